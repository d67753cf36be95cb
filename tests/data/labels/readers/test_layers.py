"""Shapefiles, GeoPackages, and layers in pixels."""

import json

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapefile
import shapely
from helpers.datasets import found, scene_of, write, write_image
from helpers.deploy import save_geotiff

from retina_plugin.data.labels.loading import load_data
from retina_plugin.errors import UserError

UTM = 'EPSG:32617'
NORTH_UP = rasterio.Affine(0.1, 0, 404_000, 0, -0.1, 3_285_000)
DIAMOND = [(30, 10), (50, 30), (30, 60), (12, 30), (30, 10)]
ON_MAP = [NORTH_UP @ point for point in DIAMOND]
BOX = (12, 10, 50, 60)


def save_shapefile(folder, ring=ON_MAP, crs=UTM):
    with shapefile.Writer(folder / 'trees') as layer:
        layer.field('Class', 'C')
        layer.poly([ring])
        layer.record('chêne')
    write(folder / 'trees.cpg', 'UTF-8')
    if crs:
        write(folder / 'trees.prj', rasterio.CRS.from_string(crs).to_wkt(version='WKT1_ESRI'))
    return folder / 'trees.shp'


def add_layer(file, name, shape):
    columns = [np.array(['chêne'], object)], ['label']
    how = dict(layer=name, crs=UTM, geometry_type=shape.geom_type)
    pyogrio.raw.write(file, shapely.to_wkb([shape]), *columns, **how)
    return file


def save_geopackage(folder):
    add_layer(folder / 'trees.gpkg', 'gates', shapely.Point(ON_MAP[0]))
    return add_layer(folder / 'trees.gpkg', 'trees', shapely.Polygon(ON_MAP))


def save_geojson(file, *properties):
    geometry = dict(type='Polygon', coordinates=[DIAMOND])
    features = [dict(type='Feature', geometry=geometry, properties=one) for one in properties]
    return write(file, json.dumps(features))


@pytest.mark.parametrize('save', [save_shapefile, save_geopackage])
def test_a_polygon_on_a_map_becomes_its_box(tmp_path, save):
    save_geotiff(tmp_path / 'survey.tif', UTM, NORTH_UP)
    for path in (save(tmp_path), tmp_path):
        data = load_data(path)
        assert scene_of(data, 'all') == {'survey': [('chêne', *BOX)]}
        assert not found(data.findings, 'unread')


def test_a_layer_that_is_not_whole_or_not_alone_is_refused(tmp_path):
    save_geotiff(tmp_path / 'survey.tif', UTM, NORTH_UP)
    file = save_shapefile(tmp_path, crs=None)
    with pytest.raises(UserError, match='names no coordinate system'):
        load_data(file)
    write(file, file.read_bytes()[:-20])
    with pytest.raises(UserError, match='cut short'):
        load_data(file)
    file.with_suffix('.dbf').unlink()
    with pytest.raises(UserError, match='no .dbf file'):
        load_data(file)
    with pytest.raises(UserError, match=r'trees \(Polygon\), plots \(Polygon\)'):
        load_data(add_layer(save_geopackage(tmp_path), 'plots', shapely.Polygon(ON_MAP)))
    with pytest.raises(UserError, match='is not a GeoPackage'):
        load_data(write(tmp_path / 'other.gpkg', '<OGRVRTDataSource/>'))


def test_a_gis_draws_over_a_plain_image_with_y_below_zero(tmp_path):
    write_image(tmp_path / 'photo.jpg')
    data = load_data(save_shapefile(tmp_path, [(x, -y) for x, y in DIAMOND[::-1]], crs=None))
    assert scene_of(data, 'all') == {'photo': [('chêne', *BOX)]}


@pytest.mark.parametrize(
    ('properties', 'name'),
    [
        (
            dict(objectType='annotation', classification=dict(name='Tumor', color=[9, 0, 0])),
            'Tumor',
        ),
        (dict(objectType='cell', classification=dict(names=['Tumor', '1+'])), 'Tumor: 1+'),
        (dict(objectType='annotation', isLocked=True), 'object'),
    ],
)
def test_qupaths_pixels_are_pixels_even_over_a_map(tmp_path, properties, name):
    save_geotiff(tmp_path / 'slide.ome.tif', UTM, NORTH_UP)
    write_image(tmp_path / 'other.tif')
    data = load_data(save_geojson(tmp_path / 'slide.geojson', properties))
    assert scene_of(data, 'all') == {'slide.ome': [(name, *BOX)]}


def test_a_layer_in_pixels_needs_one_image(tmp_path):
    write_image(tmp_path / 'a.png')
    file = save_geojson(tmp_path / 'cells.geojson', dict(label='cell'))
    assert scene_of(load_data(file), 'all') == {'a': [('cell', *BOX)]}
    write_image(tmp_path / 'b.png')
    with pytest.raises(UserError, match="Give the layer its image's name"):
        load_data(file)
