"""Images as cameras, microscopes and GIS tools save them."""

import json

import numpy as np
import pytest
import rasterio
import tifffile
from helpers.cameras import save_heic
from helpers.datasets import found, skip_unless_pillow_writes, write
from helpers.deploy import save_geotiff
from PIL import Image
from rasterio import Affine, warp

from retina_plugin.data.images.depth import survey
from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import has_frames, open_file
from retina_plugin.runtime.images.raster import Raster, open_raster

pytestmark = pytest.mark.filterwarnings('ignore:No scaling is known')


def scene(number=0):
    """A red square that moves to the right."""
    pixels = np.full((64, 96, 3), 40, np.uint8)
    pixels[8:24, 8 + 16 * number : 24 + 16 * number] = 220, 30, 30
    return pixels


def pages_of(path):
    with open_file(str(path)) as image:
        return [(one.samples and Raster(one.samples)[:, :], one.time) for one in image.pages()]


@pytest.mark.parametrize(
    ('place', 'value', 'dtype'),
    [
        (np.s_[3:60:20, 50], 65535, 'u2'),
        (np.s_[::7, ::9, 1], 40000, 'u2'),
        (np.s_[:, 50], 52000, 'u2'),
        (np.s_[40:48, 50:58], 65535, 'u2'),
        (np.s_[30], -32768, 'i2'),
        (np.s_[::7, ::9], 1e30, 'f4'),
    ],
    ids=['a few', 'many', 'a column', 'a glint', 'a dead row', 'float'],
)
def test_stuck_pixels_do_not_change_the_scaling(tmp_path, place, value, dtype):
    clean = scene().astype(dtype) * 12
    hot = clean.copy()
    hot[place] = value
    tifffile.imwrite(path := str(tmp_path / 'a.tif'), hot, photometric='rgb')
    assert survey([path], None) == (360, 2640)
    expected = ((clean - 360.0) * 256 / 2280).clip(0, 255)
    np.testing.assert_allclose(
        open_raster(path)[:, :][hot == clean], expected[hot == clean], atol=1
    )


def test_small_bright_objects_on_a_dark_ground_are_the_picture(tmp_path):
    values = np.random.default_rng(0).integers(100, 200, (64, 96), np.uint16)
    values[10:14, 10:14] = 9000
    tifffile.imwrite(path := str(tmp_path / 'a.tif'), values)
    assert survey([path], None)[1] == 9000


@pytest.mark.parametrize('turns', range(4))
def test_a_heic_photo_is_turned_once_and_trained_on(tmp_path, turns):
    path = save_heic(tmp_path / 'IMG_1.HEIC', scene(), turns)
    write(tmp_path / 'boxes.csv', 'IMG_1.HEIC,2,2,20,20,cat\n')
    expected = np.rot90(scene(), turns).astype(int)
    assert np.abs(open_raster(path)[:, :] - expected).mean() < 3
    sample = RetinaDataset(tmp_path, 'all', pipeline=[dict(type='LoadImageFromFile')])[0]
    assert (sample['height'], sample['width'], 3) == sample['img'].shape == expected.shape


@pytest.mark.parametrize('size', [40, -30])
def test_a_heic_photo_cut_short_is_named(tmp_path, size):
    path = save_heic(tmp_path / 'a.heic', scene())
    with pytest.raises(UserError, match='a.heic is truncated'):
        open_raster(write(path, path.read_bytes()[:size]))


@pytest.mark.parametrize('suffix', ['.gif', '.png', '.webp', '.avif', '.tif'])
def test_every_frame_is_read_with_its_time(tmp_path, suffix):
    skip_unless_pillow_writes(suffix)
    first, *rest = (Image.fromarray(scene(number)) for number in range(3))
    options = dict(duration=[100, 500, 100], lossless=True)
    first.save(path := tmp_path / f'a{suffix}', save_all=True, append_images=rest, **options)
    pixels, times = zip(*pages_of(path))
    assert np.abs(np.array(pixels, int) - [scene(n) for n in range(3)]).mean() < 2
    assert times == ((None,) * 3 if suffix == '.tif' else (0, 0.1, 0.6))
    write(tmp_path / 'boxes.csv', f'{path.name},8,8,24,24,cat\n')
    assert found(load_data(tmp_path).findings, 'first_frame') == str(path)
    assert np.abs(open_raster(path)[:, :] - scene().astype(int)).mean() < 2


def test_boxes_of_a_later_frame_are_not_put_on_the_first(tmp_path):
    tifffile.imwrite(tmp_path / 'a.tif', [scene(0), scene(1)], photometric='rgb')
    rows = 'file_name,x1,y1,x2,y2,class,frame\na.tif,8,8,24,24,cat,0\na.tif,24,8,40,24,cat,1\n'
    with pytest.raises(UserError, match='line 3 labels a frame or page'):
        load_data(write(tmp_path / 'boxes.csv', rows))


def test_overviews_masks_and_previews_are_not_frames(tmp_path):
    with rasterio.open(save_geotiff(tmp_path / 'gdal.tif', 4326, Affine.scale(0.1)), 'r+') as file:
        file.write_mask(True)
        file.build_overviews([2, 4])
    with tifffile.TiffWriter(tmp_path / 'pyramid.tif') as file:
        for step in (1, 2):
            file.write(scene()[::step, ::step], tile=(16, 16))
    photo = Image.fromarray(scene())
    photo.save(tmp_path / 'phone.jpg', 'MPO', save_all=True, append_images=[photo.reduce(2)])
    assert not [path.name for path in tmp_path.iterdir() if has_frames(str(path))]


def test_pages_keep_their_own_sizes_and_outlast_a_damaged_one(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / 'a.tif') as file:
        file.write(scene(0))
        file.write(scene(0)[::2, ::2], subfiletype=1)
        file.write(scene(1), compression='zlib')
        file.write(scene(2)[:40])
    with tifffile.TiffFile(path) as file:
        at, last = file.pages[2].dataoffsets[0], file.pages[3].offset
    content = bytearray(path.read_bytes())
    content[at : at + 20] = bytes(20)
    (first, _), (second, _), (third, _) = pages_of(write(path, bytes(content)))
    assert second is None and (first == scene(0)).all() and (third == scene(2)[:40]).all()
    with pytest.raises(UserError, match='before its last page'):
        pages_of(write(path, bytes(content[:last])))


@pytest.mark.parametrize(('size', 'way'), [((30, 8000), 'horizontal'), ((8000, 30), 'vertical')])
def test_an_image_that_shrinks_to_one_pixel_can_be_flipped(tmp_path, size, way):
    Image.new('RGB', size, (9, 9, 9)).save(tmp_path / 'a.png')
    write(tmp_path / 'boxes.csv', 'a.png,2,2,20,20,cat\n')
    steps = [
        dict(type='LoadImageFromFile'),
        dict(type='Resize', scale=(384, 288), keep_ratio=True),
        dict(type='RandomFlip', prob=1.0, direction=way),
        dict(type='PackDetInputs'),
    ]
    pixels = RetinaDataset(tmp_path, 'all', pipeline=steps)[0]['inputs']
    assert sorted(pixels.shape) == [1, 3, 384] and (pixels == 9).all()


@pytest.mark.parametrize('turns', [(-1, -1), (0, 0), (0, -1)], ids=['west', 'east', 'wrapped'])
@pytest.mark.parametrize(
    ('crs', 'transform'),
    [
        ('EPSG:4326', Affine(1e-5, 0, 179.9996, 0, -1e-5, -16.8)),
        ('EPSG:4326', Affine(1e-5, 0, -180.0004, 0, -1e-5, -16.8)),
        ('EPSG:4326', Affine(1e-5, 0, 204.5, 0, -1e-5, 19.5)),
        ('EPSG:3857', Affine(1, 0, 20_037_468, 0, -1, -1_900_000)),
    ],
)
def test_a_polygon_finds_its_image_on_any_turn_of_the_earth(tmp_path, crs, transform, turns):
    save_geotiff(tmp_path / 'a.tif', crs, transform)
    xs, ys = rasterio.transform.xy(transform, [10, 50], [20, 70], offset='ul')
    lons, (north, south) = warp.transform(crs, 'EPSG:4326', xs, ys)
    west, east = (lon % 360 + 360 * turn for lon, turn in zip(lons, turns))
    ring = np.array([(west, north), (west, south), (east, south), (east, north), (west, north)])
    opposite = np.c_[ring[:, 0] % 360 - 180, ring[:, 1]]  # On the far side, so on no image.
    shapes = (dict(type='Polygon', coordinates=[one.tolist()]) for one in (ring, opposite))
    layer = dict(type='FeatureCollection', features=[dict(geometry=one) for one in shapes])
    write(tmp_path / 'a.geojson', json.dumps(layer))
    boxes = load_data(tmp_path / 'a.geojson').split('all').boxes.xyxy
    np.testing.assert_allclose(boxes, [(20, 10, 70, 50)], atol=0.02)
