"""JPEG, PNG and ordinary TIFF files need only OpenCV, and read as they do with every library."""

import io
import struct
import sys

import numpy as np
import pytest
import rasterio
import tifffile
from helpers.deploy import picture
from PIL import Image

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import read_header
from retina_plugin.runtime.images.raster import open_raster

pytestmark = pytest.mark.filterwarnings('ignore::rasterio.errors.NotGeoreferencedWarning')


def uninstall(monkeypatch):
    monkeypatch.delitem(sys.modules, 'retina_plugin.runtime.images.tiff', raising=False)
    for library in ('PIL', 'rasterio', 'tifffile'):
        monkeypatch.setitem(sys.modules, library, None)


def save_map(path, bands=3, overviews=(), masked=False, **options):
    pixels = picture(0, 120, 90)
    pixels[:20, :30] = 255
    pixels[50:, :, 0] = 255  # One band alone at that value is still data.
    with rasterio.open(path, 'w', 'GTiff', 120, 90, bands, dtype='uint8', **options) as file:
        file.write(pixels[..., [0, 1, 2, 0][:bands]].transpose(2, 0, 1))
        if masked:
            file.write_mask(pixels[..., 1] > 9)
        if overviews:
            file.build_overviews(overviews)
    return path


@pytest.mark.parametrize(
    'options',
    [
        {},
        dict(compress='lzw', nodata=255),
        dict(compress='deflate', predictor=2, tiled=True, blockxsize=32, blockysize=32),
        dict(compress='packbits', interleave='band', endianness='big'),
        dict(bands=1, nodata=255, overviews=[2, 4]),
    ],
    ids=str,
)
def test_a_plain_map_has_gdals_pixels_and_no_data(tmp_path, monkeypatch, options):
    path = save_map(tmp_path / 'a.tif', **options)
    pixels, no_data = open_raster(path).read()
    assert (no_data is not None) == ('nodata' in options)
    uninstall(monkeypatch)
    np.testing.assert_equal(open_raster(path).read(), (pixels, no_data))


@pytest.mark.parametrize(
    'save',
    [
        lambda path: save_map(path, bands=4),
        lambda path: save_map(path, masked=True),
        lambda path: save_map(path, compress='jpeg'),
        lambda path: save_map(path, bigtiff='yes'),
        lambda path: tifffile.imwrite(path, picture(0).astype(np.uint16)),
        lambda path: tifffile.imwrite(path, picture(0)[..., 0].view(np.int8)),
        lambda path: tifffile.imwrite(path, [picture(0), picture(1)], photometric='rgb'),
        lambda path: tifffile.imwrite(path, picture(0), extratags=[(274, 'H', 1, 6)]),
    ],
    ids=['alpha', 'mask', 'jpeg', 'big', 'deep', 'signed', 'pages', 'turned'],
)
def test_any_other_tiff_names_the_libraries_that_read_it(tmp_path, monkeypatch, save):
    save(tmp_path / 'a.tif')
    uninstall(monkeypatch)
    with pytest.raises(UserError, match='a.tif .* `pip install rasterio tifffile`'):
        open_raster(tmp_path / 'a.tif')


@pytest.mark.parametrize('compress', ['none', 'lzw'])
@pytest.mark.parametrize('share', [0.001, 0.7])
def test_a_plain_map_that_is_cut_short_is_named(tmp_path, monkeypatch, compress, share):
    content = save_map(tmp_path / 'a.tif', compress=compress).read_bytes()
    (tmp_path / 'a.tif').write_bytes(content[: int(share * len(content))])
    uninstall(monkeypatch)
    with pytest.raises(UserError, match='a.tif is truncated'):
        open_raster(tmp_path / 'a.tif')


def test_another_format_names_pillow(tmp_path, monkeypatch):
    Image.fromarray(picture(0)).save(tmp_path / 'a.webp')
    uninstall(monkeypatch)
    with pytest.raises(UserError, match='a.webp .* `pip install pillow`'):
        open_raster(tmp_path / 'a.webp')


def jpeg(orientation, size=(40, 30), endian='>', **options):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: 'A maker', 0x0112: orientation})
    Image.fromarray(picture(0, *size)).save(file := io.BytesIO(), 'JPEG', exif=exif, **options)
    return file.getvalue()


def segment(marker, content):
    return struct.pack('>BBH', 0xFF, marker, len(content) + 2) + content


@pytest.mark.parametrize(
    'before',
    [
        b'',
        b'\xff\xff\xff',
        segment(0xE1, b'http://ns.adobe.com/xap/1.0/\0<x/>') + b'stray\xff\0',
        segment(0xE2, jpeg(3, (8, 8))),
        segment(0xE1, b'Exif\0\0II*\0\xff\xff\xff\x7f'),
    ],
    ids=['nothing', 'fill', 'xmp and stray bytes', 'a preview', 'garbled exif'],
)
@pytest.mark.parametrize('options', [{}, dict(progressive=True, endian='<')], ids=str)
@pytest.mark.filterwarnings('ignore:Corrupt EXIF')
def test_a_jpegs_header_is_the_one_that_pillow_reads(tmp_path, monkeypatch, before, options):
    content = jpeg(6, **options)
    (tmp_path / 'a.jpg').write_bytes(content[:2] + before + content[2:])
    image = Image.open(tmp_path / 'a.jpg')
    expected = image.size, image.getexif().get(0x0112, 1)
    uninstall(monkeypatch)
    header = read_header(str(tmp_path / 'a.jpg'))
    assert (header.stored, header.orientation) == expected
