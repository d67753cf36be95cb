"""Objects of any size are found once, by the view that suits them."""

import cv2
import numpy as np
import pytest
import tifffile
from helpers.datasets import csv_text, write
from helpers.deploy import CLASSES, assert_same, picture, save_lively_model, stock_config

import retina_plugin as rp
from retina_plugin.errors import UserError
from retina_plugin.runtime import extra_views
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.extra_views import ZoomedPart, join_view, rule_for
from retina_plugin.runtime.images.input import ExtraView, Input
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.images.resizing import ResizeRule, resize
from retina_plugin.runtime.images.values import InMemory
from retina_plugin.runtime.merging import pairwise_iou
from retina_plugin.runtime.path import Rules, Sight, detect

COARSER = ExtraView(zoom=0.5, tile=320, limit=360)
FINER = ExtraView(zoom=4, tile=320, limit=12)


def scored(*rows):
    """Each row is a box, a score and a label."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Boxes(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


def short_sighted(rule):
    """A stand-in for a network, which sees white squares of 6 to 400 px."""

    def look(images):
        for image in images:
            own_rule = rule_for(image, rule)
            pixels = resize(image.read()[0], own_rule)
            stats = cv2.connectedComponentsWithStats(np.uint8(pixels[..., 0] > 127))[2][1:, :4]
            stats = stats[(stats[:, 2:].min(axis=1) >= 6) & (stats[:, 2:].max(axis=1) <= 400)]
            boxes = np.c_[stats[:, :2], stats[:, :2] + stats[:, 2:]]
            boxes = boxes * image.size[0] / pixels.shape[1]
            yield Sight(scored(*[(*box, 0.9, 0) for box in boxes]))

    return look


@pytest.mark.parametrize(
    'reading',
    [
        Input(tile=320, views=(ExtraView(0.125, 320, 360),)),
        Input(resize=ResizeRule((800, 800)), views=(COARSER, ExtraView(3, 320, 12))),
    ],
    ids=['tiled', 'whole'],
)
def test_each_object_is_found_once_whatever_its_size(reading):
    truth = np.array([(96, 96, 1496, 1496), (1800, 300, 1950, 450), (2100, 1500, 2109, 1509)])
    pixels = np.zeros((1800, 2400, 3), np.uint8)
    for x1, y1, x2, y2 in truth:
        pixels[y1:y2, x1:x2] = 255
    images = [Raster(InMemory(pixels)), Raster(InMemory(np.zeros_like(pixels)))]
    rules = Rules(tile=reading.tile, input=reading)
    (found, _), (nothing, _) = detect(images, short_sighted(reading.resize), rules)
    assert len(found) == 3 and not len(nothing)
    assert pairwise_iou(truth, found.boxes).max(axis=1).min() > 0.95


@pytest.mark.parametrize(
    ('main', 'extra', 'left'),
    [
        ((0, 0, 300, 300, 0.9, 0), (0, 0, 550, 550, 0.6, 0), [0.6]),  # A fragment goes.
        ((0, 0, 500, 500, 0.9, 0), (0, 0, 550, 550, 0.6, 0), [0.9]),  # One object, seen twice.
        ((0, 0, 300, 300, 0.9, 0), (0, 0, 550, 550, 0.2, 0), [0.9, 0.2]),  # A guess hides nothing.
        ((0, 0, 300, 300, 0.9, 1), (0, 0, 550, 550, 0.6, 0), [0.9, 0.6]),  # Another class.
        ((0, 0, 100, 100, 0.9, 0), (0, 0, 550, 550, 0.6, 0), [0.9, 0.6]),  # An object in front.
        ((0, 0, 100, 100, 0.5, 0), (400, 0, 600, 200, 0.6, 0), [0.5]),  # Not this view's size.
    ],
)
def test_a_coarser_view_takes_only_what_is_its_own(main, extra, left):
    assert join_view(scored(main), scored(extra), COARSER, 1).scores == pytest.approx(left)


def test_a_finer_view_replaces_the_main_views_specks():
    main = scored((0, 0, 400, 400, 0.9, 0), (503, 503, 519, 519, 0.8, 0))
    finer = scored((500, 500, 508, 508, 0.7, 0), (0, 0, 200, 200, 0.6, 0))
    joined = join_view(main, finer, FINER, factor=0.25)
    assert joined.boxes.tolist() == [[0, 0, 400, 400], [500, 500, 508, 508]]


def test_a_part_read_in_stripes_is_the_mean_of_its_pixels(monkeypatch):
    monkeypatch.setattr(extra_views, '_STRIPE', 2000)
    pixels = picture(0, 120, 88)
    zoomed, no_data = ZoomedPart(Raster(InMemory(pixels)), 0.25).read(bgr=True)
    means = pixels.reshape(22, 4, 30, 4, 3).mean(axis=(1, 3))
    assert no_data is None and np.abs(zoomed[..., ::-1] - means).max() <= 0.5


@pytest.mark.parametrize('views', [[dict(zoom=0, tile=64, limit=1)], [dict(zoom=2)], 'coarse'])
def test_a_damaged_view_is_refused(views):
    with pytest.raises(UserError, match='view'):
        Input(views=views)


@pytest.mark.filterwarnings('ignore:The cap of')
@pytest.mark.parametrize('tile', [None, 64])
def test_testing_predicting_and_an_exported_file_give_the_same_boxes(tmp_path, tile):
    pixels = np.maximum(picture(0, 150, 100), 1)
    pixels[:, :40] = 0  # No data.
    tifffile.imwrite(tmp_path / 'a.tif', pixels, extratags=[(42113, 's', 0, '0', True)])
    rows = csv_text(dict(a=[(CLASSES[0], 50, 5, 90, 45)])).replace('.jpg', '.tif')
    write(tmp_path / 'test.csv', rows)
    views = [dict(zoom=0.5, tile=64, limit=40), dict(zoom=1.5, tile=96, limit=16)]
    plain = save_lively_model(tmp_path / 'plain.pth')
    model = save_lively_model(tmp_path / 'a.pth', stock_config({'model_input.views': views}))

    options = dict(tile=tile, max_detections=100)

    def predicted(file):
        return rp.Detector(file, threshold='all', **options)(tmp_path / 'a.tif')

    found = predicted(model)
    assert not np.array_equal(found.scores, predicted(plain).scores)
    data = tmp_path / 'test.csv'
    (result,) = rp.evaluate(model, data=data, work_dir=tmp_path / 's', **options).details.results
    assert_same(found, rp.Detections(result.boxes, result.scores, result.labels))
    if not tile:
        exported = rp.export(model, tmp_path / 'a.onnx', max_detections=100)
        assert_same(predicted(exported.path), found)
        assert rp.evaluate(model, data=data, tta=True, work_dir=tmp_path / 't').details.results
