"""Objects at known places on the ground, as images with different grids would find them."""

import json

import numpy as np
import pytest
from helpers.deploy import read_predictions, save_geotiff, save_lively_model
from rasterio import Affine, warp
from rasterio.crs import CRS

from retina_plugin import save_predictions
from retina_plugin.data.labels.loading import load_data
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.georeference import Georeference
from retina_plugin.toolkit.maps.ground import join

pytestmark = pytest.mark.filterwarnings('ignore::PendingDeprecationWarning')
UTM = 'EPSG:32617'
ORIGIN = np.array([404_000, 3_285_000])
# Discs 4 m wide, as metres east and south of the origin.
TREES = np.array([(x, y) for x in range(5, 100, 9) for y in range(5, 40, 9)])


def image(west, width, pixel=0.1, crs=UTM, degrees=0, trees=TREES, home=UTM, origin=ORIGIN):
    """A strip of the ground from `west`, its boxes, and which tree each is of."""

    def on_map(points):
        points = np.transpose(warp.transform(home, crs, *(origin + points * (1, -1)).T))
        return np.c_[points[:, 0] % 360, points[:, 1]] if crs == 'EPSG:4326' else points

    corner, east = on_map(np.array([(west, 0), (west + 1, 0)]))
    scale = np.linalg.norm(east - corner) * pixel
    transform = Affine.translation(*corner) * Affine.rotation(degrees) * Affine.scale(scale, -scale)
    size = round(width / pixel), round(45 / pixel)
    turn = np.linspace(0, 2 * np.pi, 65)
    boxes, which = [], []
    for number, centre in enumerate(trees):
        rim = np.transpose(~transform * on_map(centre + 2 * np.c_[np.cos(turn), np.sin(turn)]).T)
        if ((rim > 0) & (rim < size)).all(axis=1).sum() > 12:
            boxes.append(np.r_[rim.min(axis=0), rim.max(axis=0)].clip(0, size * 2))
            which.append(number)
    jitter = np.random.default_rng(round(abs(west))).uniform(-0.5, 0.5, (len(boxes), 4))
    found = Boxes(boxes + jitter, 0.7 + jitter[:, 0] / 2, np.zeros(len(boxes), int))
    place = Georeference('', *size, CRS.from_user_input(crs), np.reshape(transform, (3, 3)))
    return place, found, np.array(which)


def kept_trees(images, same_object=0.7):
    places, found, which = zip(*images)
    joined = join(places, found, same_object)
    return sorted(np.concatenate([trees[one.kept] for trees, one in zip(which, joined)]))


@pytest.mark.parametrize(
    'second',
    [
        dict(west=30, width=70),
        dict(west=31, width=69, pixel=0.37),
        dict(west=30, width=70, crs='EPSG:32616'),
        dict(west=30, width=70, crs='EPSG:3857', pixel=0.05),
        dict(west=30, width=70, crs='EPSG:4326'),
        dict(west=30, width=70, degrees=25),
        dict(west=59, width=41),
        dict(west=0, width=59),
    ],
    ids=['alike', 'coarse', 'next zone', 'Mercator', 'degrees', 'turned', 'abutting', 'a copy'],
)
def test_each_object_is_kept_once(second):
    images = image(0, 59), image(**second)
    every = np.concatenate([which for *_, which in images])
    assert kept_trees(images) == sorted(set(every)) != sorted(every)


def test_across_longitude_180():
    there = dict(home='EPSG:3832', origin=np.array([3_339_540, -1_900_000]))
    images = image(0, 59, crs='EPSG:32760', **there), image(30, 70, crs='EPSG:4326', **there)
    assert kept_trees(images) == sorted({*images[0][2], *images[1][2]})


def test_many_images_of_one_place():
    assert kept_trees([image(-west, 130, trees=TREES[:6]) for west in range(25)]) == [*range(6)]


@pytest.mark.parametrize('west', [59, 58.5, 40])
def test_a_cut_object_gets_its_whole_box(west):
    places, found, _ = zip(*(image(*at, trees=[(59, 5)]) for at in ((0, 59), (west, 40))))
    first, second = join(places, found, 0.7)
    (box,) = np.r_[first.boxes[first.kept], second.boxes[second.kept] + [west * 10, 0] * 2]
    assert box == pytest.approx([570, 30, 610, 70], abs=1.5)


def test_two_classes_are_one_object_unless_each_is_wanted():
    images = image(0, 59, trees=[(40, 5)]), image(30, 70, trees=[(40, 5)])
    images[1][1].labels[:] = 1
    assert kept_trees(images) == [0] and kept_trees(images, 1.0) == [0, 0]


def test_neighbours_that_one_image_each_found_stay_apart():
    images = image(0, 59, trees=[(40, 5)]), image(30, 70, trees=[(42.5, 5)])
    assert len(kept_trees(images)) == 2


def test_the_layer_and_the_total_count_objects_and_each_image_trains_on_all_its_own(tmp_path):
    model, out = save_lively_model(tmp_path / 'model.pth'), tmp_path / 'out'
    for name, east in (('a', 0), ('b', 0), ('far', 500)):
        save_geotiff(tmp_path / f'{name}.tif', UTM, Affine(0.1, 0, 404_000 + east, 0, -0.1, 3e6))
    summary = save_predictions(model, tmp_path, out, geojson=True, no_pictures=True)
    each = len(read_predictions(out)) // 3
    features = json.loads((out / 'predictions.geojson').read_bytes())['features']
    assert len(features) == summary.detections.total() == 2 * each > 0
    split = load_data(out / 'predictions.geojson').split('all')
    assert np.bincount(split.boxes.image).tolist() == [each] * 3
