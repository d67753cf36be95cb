import json

import numpy as np
import pytest
import rasterio
from helpers.deploy import read_predictions, save_geotiff, save_lively_model, save_picture
from rasterio import warp

from retina_plugin import save_predictions
from retina_plugin.errors import UserError
from retina_plugin.toolkit.predict.torch_network import TorchNetwork

Affine = rasterio.Affine
NORTH_UP = Affine(0.1, 0, 404_000, 0, -0.1, 3_285_000)


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    return save_lively_model(tmp_path_factory.mktemp('model') / 'model.pth')


def layer(model, image):
    out = image.parent / 'out'
    save_predictions(model, image, out, geojson=True, no_pictures=True)
    content = json.loads((out / 'predictions.geojson').read_text(encoding='utf-8'))
    assert content['type'] == 'FeatureCollection' and 'crs' not in content and content['features']
    return zip(content['features'], read_predictions(out), strict=True)


def signed_area(ring):
    """By the shoelace formula: positive if counter-clockwise."""
    assert ring[0] == ring[-1]
    x, y = (np.array(ring) - ring[0]).T
    return (x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


@pytest.mark.parametrize(
    ('crs', 'transform'),
    [
        ('EPSG:32617', NORTH_UP),
        ('EPSG:32617', Affine(0.087, -0.035, 404_000, -0.05, -0.095, 3_285_000)),
        ('EPSG:32617', Affine(0.1, 0, 404_000, 0, 0.1, 3_285_000)),
        ('EPSG:4326', Affine(1e-6, 0, 151.2, 0, -1e-6, -33.9)),
        ('EPSG:2180', Affine(0.5, 0, 637_000, 0, -0.5, 486_000)),  # Its northing comes first.
    ],
    ids=['north up', 'rotated', 'south up', 'degrees', 'swapped axes'],
)
def test_polygons_lie_where_gdal_puts_the_boxes(tmp_path, model, crs, transform):
    for feature, row in layer(model, save_geotiff(tmp_path / 'a.tif', crs, transform)):
        x, y, width, height = row['bbox']
        corners = [y, y, y + height, y + height], [x, x + width, x + width, x]
        points = list(zip(*rasterio.transform.xy(transform, *corners, offset='ul')))
        polygon = dict(type='Polygon', coordinates=[points + points[:1]])
        (expected,) = warp.transform_geom(crs, 'EPSG:4326', polygon)['coordinates']
        (ring,) = feature['geometry']['coordinates']
        assert len(ring) == 5 and signed_area(ring) > 0
        apart = np.abs(np.array(expected)[:, None] - ring).max(axis=2).min(axis=1)
        assert apart.max() < 1e-7  # A centimetre.
        assert feature['properties'] == {
            'file_name': 'a.tif',
            'class': row['category_name'],
            'score': row['score'],
        }


def test_a_box_across_the_antimeridian_is_cut_there(tmp_path, model):
    transform = Affine(0.001, 0, 179.94, 0, -0.001, -16.8)
    kinds = set()
    for feature, row in layer(model, save_geotiff(tmp_path / 'a.tif', 'EPSG:4326', transform)):
        kind, parts = feature['geometry'].values()
        rings = [part[0] for part in parts] if kind == 'MultiPolygon' else parts
        assert all(np.abs(ring).max() <= 180 and signed_area(ring) > 0 for ring in rings)
        area = row['bbox'][2] * row['bbox'][3] * 1e-6
        assert sum(map(signed_area, rings)) == pytest.approx(area, rel=0.01)
        kinds.add(kind)
    assert kinds == {'Polygon', 'MultiPolygon'}


@pytest.mark.parametrize(
    ('make', 'message'),
    [
        (save_picture, 'no georeference'),
        (lambda path: save_geotiff(path, None, NORTH_UP), 'no coordinate system'),
        (lambda path: save_geotiff(path, 'EPSG:4326', NORTH_UP), "don't fit"),
    ],
)
def test_an_image_with_no_place_is_refused_before_any_work(
    tmp_path, model, monkeypatch, make, message
):
    save_geotiff(tmp_path / 'a.tif', 'EPSG:32617', NORTH_UP)
    make(tmp_path / 'b.tif')
    monkeypatch.delattr(TorchNetwork, '__call__')
    with pytest.raises(UserError, match=f'b.tif.*{message}'):
        save_predictions(model, tmp_path, tmp_path / 'out', geojson=True)
    assert not (tmp_path / 'out').exists()
