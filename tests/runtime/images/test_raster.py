import os

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
from PIL import Image

from retina_plugin.data.images.depth import survey
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import read_header
from retina_plugin.runtime.images.georeference import read_georeference
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.raster import on_data, open_raster
from retina_plugin.runtime.images.values import DamagedImage

pytestmark = pytest.mark.filterwarnings('ignore::rasterio.errors.NotGeoreferencedWarning')
TILED = dict(tiled=True, blockxsize=32, blockysize=16)


def noise(bands=3, dtype=np.uint8, high=256):
    return np.random.default_rng(0).integers(1, high, (70, 90, bands)).astype(dtype)


def by_gdal(path, values, mask=None, **options):
    height, width, count = values.shape
    shape = dict(width=width, height=height, count=count, dtype=values.dtype)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        rasterio.open(path, 'w', 'GTiff', **shape, **options) as file,
    ):
        file.write(values.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)
    return str(path)


@pytest.mark.parametrize(
    'options',
    [
        {},
        TILED,
        dict(photometric='minisblack'),
        dict(interleave='band'),
        dict(compress='lzw', predictor=2, blockysize=8),
        dict(compress='deflate', interleave='band', **TILED),
        dict(compress='zstd', bigtiff='yes', **TILED),
        dict(compress='packbits', endianness='big'),
    ],
    ids=str,
)
def test_any_window_of_any_layout_holds_what_gdal_wrote(tmp_path, options):
    values, rng = noise(), np.random.default_rng(1)
    raster = open_raster(by_gdal(tmp_path / 'a.tif', values, **options))
    np.testing.assert_array_equal(raster, values)
    for _ in range(20):
        (x1, x2), (y1, y2) = (np.sort(rng.choice(side + 1, 2, False)) for side in (90, 70))
        np.testing.assert_array_equal(raster[y1:y2, x1:x2], values[y1:y2, x1:x2])
    np.testing.assert_array_equal(raster.within((9, 5, 99, 60))[2:8, 70:], values[7:13, 79:])


@pytest.mark.parametrize('options', [dict(photometric='ycbcr', **TILED), dict(interleave='band')])
def test_a_jpeg_inside_a_tiff_gives_the_picture(tmp_path, options):
    smooth = np.asarray(Image.fromarray(noise()[:3, :3]).resize((90, 70)))
    path = by_gdal(tmp_path / 'a.tif', smooth, compress='jpeg', jpeg_quality=98, **options)
    np.testing.assert_allclose(open_raster(path), smooth, atol=8)


@pytest.mark.parametrize('mode', ['1', 'P', 'CMYK', 'LA'])
def test_other_colour_models_are_read_as_pillow_shows_them(tmp_path, mode):
    image = Image.fromarray(noise()).convert(mode)
    image.save(tmp_path / 'a.tif')
    np.testing.assert_array_equal(open_raster(tmp_path / 'a.tif'), image.convert('RGB'))


@pytest.mark.parametrize(
    ('options', 'shown'),
    [
        (dict(nbits=4), [0, 17, 255]),
        (dict(nbits=1, photometric='miniswhite'), [255, 0, 0]),
        (dict(nbits=4, photometric='miniswhite'), [255, 238, 0]),
        (dict(photometric='miniswhite'), [255, 254, 240]),
    ],
)
def test_few_bits_and_inverted_grey_span_black_to_white(tmp_path, options, shown):
    path = by_gdal(tmp_path / 'a.tif', np.uint8([[[0], [1], [15]]]), **options)
    assert open_raster(path)[:, :][0].tolist() == [[one] * 3 for one in shown]


def test_a_compression_that_gdal_lacks_is_not_called_damage(tmp_path):
    with tifffile.TiffFile(path := by_gdal(tmp_path / 'a.tif', noise()), mode='r+b') as file:
        file.pages.first.tags['Compression'].overwrite(tifffile.COMPRESSION.JPEGXR)
    with pytest.raises(DamagedImage, match='a compression that GDAL lacks'):
        read_header(path)


def test_a_turned_cmyk_file_is_refused_rather_than_scrambled(tmp_path):
    Image.fromarray(noise()).convert('CMYK').save(tmp_path / 'a.tif', tiffinfo={274: 3})
    with pytest.raises(UserError, match='Save it as RGB'):
        open_raster(tmp_path / 'a.tif')


@pytest.mark.parametrize('name', ['a #1?b=!%20.tif', 'zip:é.tif', os.fsdecode(b'caf\xe9.tif')])
def test_any_name_is_a_local_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.rename(by_gdal(tmp_path / 'a.tif', noise()), name)
    np.testing.assert_array_equal(open_raster(name), noise())


def test_premultiplied_alpha_is_undone(tmp_path):
    stored = np.full((8, 8, 4), (40, 20, 10, 51), np.uint8)
    tifffile.imwrite(tmp_path / 'a.tif', stored, photometric='rgb', extrasamples=['assocalpha'])
    np.testing.assert_allclose(open_raster(tmp_path / 'a.tif')[:, :][0, 0], (200, 100, 50), atol=1)


def test_only_a_windows_own_tiles_are_decoded(tmp_path):
    values, path = noise(), tmp_path / 'a.tif'
    tifffile.imwrite(path, values, tile=(16, 16), compression='zlib')
    path.write_bytes(path.read_bytes()[:-60] + bytes(60))
    np.testing.assert_array_equal(open_raster(path)[:40, :40], values[:40, :40])
    with pytest.raises(DamagedImage, match='a.tif'):
        read_header(str(path))


@pytest.mark.parametrize('count', [2, 4, 5])
def test_other_band_counts_ask_which_to_use(tmp_path, count):
    values = noise(count)
    path = by_gdal(tmp_path / 'a.tif', values, photometric='minisblack')
    for use in (open_raster, lambda path: survey([], None, [path])):
        with pytest.raises(UserError, match=f'a.tif has {count} bands.*--bands'):
            use(path)
    for bands, places in ((f'{count},2,1', [-1, 1, 0]), (2, [1, 1, 1])):
        np.testing.assert_array_equal(open_raster(path, Input(bands=bands)), values[..., places])
    with pytest.raises(UserError, match='no band 6'):
        survey([path], (6, 2, 1))


@pytest.mark.parametrize('bands', ['0,1,2', '1,2', 'r,g,b', '', (1.5, 2, 3), '-1'])
def test_bad_bands_are_refused(bands):
    with pytest.raises(UserError, match='--bands takes'):
        Input(bands=bands)


@pytest.mark.parametrize('dtype', ['uint16', 'int16', 'uint32', 'float32', 'float64'])
def test_one_scaling_comes_from_all_the_training_images(tmp_path, dtype):
    dim, bright = noise(3, dtype, 500), noise(3, dtype, 2048)
    marked = dim.copy()
    marked[:30] = 30000
    paths = [
        by_gdal(tmp_path / 'dim.tif', marked, nodata=30000),
        by_gdal(tmp_path / 'bright.tif', bright, compress='deflate', endianness='big'),
        by_gdal(tmp_path / 'bytes.tif', noise()),
    ]
    low, high = scaling = survey(paths, None)
    np.testing.assert_allclose(scaling, np.percentile(np.r_[dim[30:], bright], [0.1, 99.9]))
    expected = np.interp(dim[30:], (low, high), (0, 255))
    np.testing.assert_allclose(
        open_raster(paths[0], Input(scaling=scaling))[30:, :], expected, atol=1
    )
    np.testing.assert_array_equal(open_raster(paths[2], Input(scaling=scaling)), noise())
    assert survey(paths[2:], None) is None


@pytest.mark.parametrize('mark', ['value', 'zero', 'nan', 'alpha', 'mask', 'none'])
def test_no_data_is_what_gdal_takes_it_to_be(tmp_path, mark):
    values = noise(4 if mark == 'alpha' else 3, np.float32 if mark == 'nan' else np.uint8, 255)
    mask = np.full(values.shape[:2], 255, np.uint8)
    values[:, :30], mask[:, :30] = dict(value=255, nan=np.nan).get(mark, 0), 0
    options = dict(
        value=dict(nodata=255), zero=dict(nodata=0), nan=dict(nodata=np.nan), mask=dict(mask=mask)
    )
    path = by_gdal(tmp_path / 'a.tif', values, **options.get(mark, {}))
    no_data = open_raster(path, Input(scaling=(0, 255))).read((10, 0, 90, 70))[1]
    boxes = np.array([[0, 0, 15, 9], [5, 5, 25, 20], [15, 5, 40, 20], [70, 60, 85, 75.0]])
    assert on_data(boxes, no_data).tolist() == [mark == 'none'] * 2 + [True] * 2
    if mark != 'none':
        with rasterio.open(path) as file:
            np.testing.assert_array_equal(no_data, file.dataset_mask()[:, 10:] == 0)


@pytest.mark.parametrize('mark', ['after overviews', 'beside', 'lerc alpha', 'lerc nan'])
def test_every_kind_of_gdal_mask_is_found(tmp_path, mark):
    path, values, mask = tmp_path / 'a.tif', noise(), np.full((70, 90), 255, np.uint8)
    mask[20:, :30] = 0
    if mark == 'lerc alpha':
        by_gdal(path, np.dstack([values, mask]), compress='lerc')
    elif mark == 'lerc nan':
        by_gdal(path, np.where(mask[..., None], values, np.nan).astype('f4'), compress='lerc')
    else:
        inside = rasterio.Env(GDAL_TIFF_INTERNAL_MASK=mark != 'beside')
        with inside, rasterio.open(by_gdal(path, values, **TILED), 'r+') as file:
            file.build_overviews([2])
            file.write_mask(mask)
        assert (tmp_path / 'a.tif.msk').exists() == (mark == 'beside')
    read_header(str(path))
    pixels, no_data = open_raster(path, Input(scaling=(0, 256))).read((10, 5, 90, 70))
    np.testing.assert_array_equal(no_data, mask[5:, 10:] == 0)
    np.testing.assert_array_equal(pixels[~no_data], values[5:, 10:][~no_data])


def test_a_file_never_leads_gdal_to_another(tmp_path):
    path, other = (by_gdal(tmp_path / name, noise()) for name in ('a.tif', 'other.tif'))
    rasterio.shutil.copy(other, tmp_path / 'a.vrt', driver='VRT')
    with pytest.raises(DamagedImage, match='not an image'):
        read_header(str(tmp_path / 'a.vrt'))
    os.rename(tmp_path / 'a.vrt', f'{path}.msk')
    with pytest.raises(DamagedImage, match='a.tif.msk'):
        read_header(path)
    with rasterio.open(other, 'r+') as file:
        file.update_tags(ns='OVERVIEWS', OVERVIEW_FILE=path)
    with pytest.raises(UserError, match='names another file'):
        read_header(other)


@pytest.mark.parametrize('orientation', range(1, 9))
def test_a_turned_pixel_keeps_its_place_on_the_map(tmp_path, orientation):
    values, path = np.zeros((70, 90), np.uint8), tmp_path / 'a.tif'
    values[5, 20] = 255
    tifffile.imwrite(path, values, extratags=[(274, 'H', 1, orientation)])
    with rasterio.open(path, 'r+') as file:
        file.crs, file.transform = 'EPSG:4326', rasterio.Affine(0.01, 0, 10, 0, -0.01, 50)
    raster, place = open_raster(path), read_georeference(path)
    centre = np.argwhere(raster[:, :][..., 0])[:, ::-1] + 0.5
    assert (place.width, place.height) == raster.size == Image.open(path).size
    np.testing.assert_allclose(place.to_lonlat(centre), [[10.205, 49.945]])
    np.testing.assert_allclose(place.boxes_around([np.array([[10.205, 49.945]])])[:, :2], centre)


def test_an_overview_is_the_mean_of_each_block(tmp_path, monkeypatch):
    monkeypatch.setattr('retina_plugin.runtime.images.raster._STRIPE', 900)
    small = open_raster(by_gdal(tmp_path / 'a.tif', noise(), **TILED)).overview(18)
    np.testing.assert_allclose(small, noise().reshape(14, 5, 18, 5, 3).mean((1, 3)), atol=1)
