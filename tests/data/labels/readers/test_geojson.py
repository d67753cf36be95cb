import json

import numpy as np
import pytest
import rasterio
from helpers.datasets import found, scene_of
from helpers.deploy import read_predictions, save_geotiff, save_lively_model
from rasterio import warp

import retina_plugin as rp
from retina_plugin.data.labels.loading import load_data

UTM = 'EPSG:32617'
NORTH_UP = rasterio.Affine(0.1, 0, 404_000, 0, -0.1, 3_285_000)
TURNED = NORTH_UP @ rasterio.Affine.rotation(30)
DIAMOND = [(30, 10), (50, 30), (30, 60), (12, 30), (30, 10)]


def feature(transform, pixels=DIAMOND, crs=UTM, **properties):
    outline = dict(type='MultiPolygon', coordinates=[[[transform @ point for point in pixels]]])
    geometry = warp.transform_geom(UTM, crs, outline)
    return dict(type='Feature', properties=properties, geometry=geometry)


def save_layer(folder, features, transform=NORTH_UP, crs='urn:ogc:def:crs:EPSG::32617'):
    """As QGIS saves a layer."""
    save_geotiff(folder / 'survey.tif', UTM, transform)
    named = dict(crs=dict(type='name', properties=dict(name=crs))) if crs else {}
    content = dict(type='FeatureCollection', name='trees', **named, features=features)
    (folder / 'trees.geojson').write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize('transform', [NORTH_UP, TURNED])
@pytest.mark.parametrize(
    ('crs', 'name'),
    [
        (UTM, 'urn:ogc:def:crs:EPSG::32617'),
        ('EPSG:3857', 'urn:ogc:def:crs:EPSG::3857'),
        ('EPSG:4326', 'urn:ogc:def:crs:OGC:1.3:CRS84'),
        ('EPSG:4326', None),
    ],
)
def test_a_polygon_becomes_its_box_in_pixels(tmp_path, transform, crs, name):
    features = [feature(transform, crs=crs, fid=1, Label='oak', height=12)]
    data = load_data(save_layer(tmp_path, features, transform, name))
    assert scene_of(data, 'all') == {'survey': [('oak', 12, 10, 50, 60)]}
    assert 'height' in found(data.findings, 'unread')


def test_points_and_polygons_off_the_image_are_named(tmp_path):
    point = dict(type='Feature', geometry=dict(type='Point', coordinates=NORTH_UP @ (5, 5)))
    features = [feature(NORTH_UP), point, feature(NORTH_UP, np.add(DIAMOND, 500).tolist())]
    data = load_data(save_layer(tmp_path, features))
    assert scene_of(data, 'all') == {'survey': [('object', 12, 10, 50, 60)]}
    assert found(data.findings, 'boxless_object').endswith('feature 2')
    assert found(data.findings, 'outside_box').endswith('feature 3')


def test_an_unclear_class_or_coordinate_system_is_refused(tmp_path):
    save_layer(tmp_path, [feature(NORTH_UP, species='oak')])
    with pytest.raises(rp.UserError, match='It has: species. Name the one'):
        load_data(tmp_path)
    assert load_data(tmp_path, class_field='species').classes == ['oak']
    with pytest.raises(rp.UserError, match='names no coordinate system'):
        load_data(save_layer(tmp_path, [feature(NORTH_UP)], crs=None))


@pytest.mark.parametrize('transform', [NORTH_UP, TURNED])
def test_a_predicted_layer_is_read_back_as_the_same_pixels(tmp_path, transform):
    image = save_geotiff(tmp_path / 'survey.tif', UTM, transform)
    model = save_lively_model(tmp_path / 'model.pth')
    rp.save_predictions(model, image, tmp_path / 'out', geojson=True, no_pictures=True)
    rows = read_predictions(tmp_path / 'out')
    (boxes,) = scene_of(rp.check(tmp_path / 'out/predictions.geojson').data, 'all').values()
    assert rows and [box[0] for box in boxes] == [row['category_name'] for row in rows]
    corners = [np.r_[row['bbox'][:2], np.add(row['bbox'][:2], row['bbox'][2:])] for row in rows]
    np.testing.assert_allclose([box[1:] for box in boxes], corners, atol=0.03)
