import struct
import zlib

import cv2
import mmcv
import numpy as np
import pytest
from helpers.datasets import (
    PIPELINE,
    TRAIN,
    found,
    skip_unless_pillow_writes,
    write,
    write_coco,
    write_csv,
    write_image,
)
from PIL import Image, ImageOps

from retina_plugin.data.labels.loading import load_data
from retina_plugin.data.samples.dataset import RetinaDataset
from retina_plugin.data.samples.transforms import LoadOrientedImage
from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import IMAGE_SUFFIXES, read_header
from retina_plugin.runtime.images.raster import open_raster


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.webp', '.tif'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_images_are_read_as_pillow_displays_them(tmp_path, suffix, orientation):
    path = write_image(tmp_path / f'a{suffix}', exif=exif(orientation), lossless=True)
    expected = ImageOps.exif_transpose(Image.open(path)).convert('RGB')
    assert read_header(str(path)).size_for(None) == expected.size
    np.testing.assert_allclose(open_raster(path), np.asarray(expected), atol=2)


@pytest.mark.parametrize(
    ('declared', 'turns', 'kind'),
    [((80, 64), 0, 'exif_ignored'), ((64, 80), -1, 'exif_applied'), ((0, 0), -1, 'exif_applied')],
)
def test_training_uses_the_orientation_that_fits_the_declared_size(tmp_path, declared, turns, kind):
    def edit(content, split):
        content['images'][0].update(width=declared[0], height=declared[1])

    path = write_image(write_coco(tmp_path, edit=edit) / 'train2017/a.jpg', exif=exif(6))
    pixels = RetinaDataset(tmp_path, 'train', pipeline=PIPELINE)[0]['inputs'].permute(1, 2, 0)
    expected = np.rot90(np.asarray(Image.open(path)), turns)[..., ::-1]
    np.testing.assert_allclose(pixels.numpy(), expected, atol=2)
    findings = load_data(tmp_path).findings
    assert str(path) in found(findings, kind)
    assert str(path) not in found(findings, 'size_mismatch')


@pytest.mark.parametrize(
    ('mode', 'format'),
    [
        ('L', 'JPEG'),
        ('CMYK', 'JPEG'),
        ('RGBA', 'PNG'),
        ('P', 'PNG'),
        ('RGB', 'PNG'),
        ('RGB', 'BMP'),
    ],
)
def test_any_colour_mode_under_any_name(tmp_path, mode, format):
    picture = Image.new('RGB', (40, 30), (204, 102, 51)).convert(mode)
    picture.save(tmp_path / 'a.jpg', format)
    np.testing.assert_allclose(open_raster(tmp_path / 'a.jpg'), picture.convert('RGB'), atol=3)


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.bmp', '.tif', '.webp'])
@pytest.mark.filterwarnings('ignore:Corrupt EXIF')
@pytest.mark.parametrize('share', [0, 0.001, 0.6])
def test_truncated_files_are_named(tmp_path, suffix, share):
    path = write_image(tmp_path / f'a{suffix}')
    write(path, path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UserError, match=path.name):
        open_raster(path)


@pytest.mark.parametrize('rest', [b'', bytes(9000)], ids=['cut', 'zeros'])
def test_half_a_jpeg_fails_the_check_too(tmp_path, rest):
    path = write_image(tmp_path / 'a.jpg')
    write(path, path.read_bytes()[:2000] + rest)
    for use in (read_header, open_raster):
        with pytest.raises(UserError, match='a.jpg is truncated'):
            use(str(path))


def test_bytes_after_the_end_of_a_jpeg_are_harmless(tmp_path):
    path = write_image(tmp_path / 'a.jpg')
    longer = write(tmp_path / 'b.jpg', path.read_bytes() + b'a motion photo \xff\xda')
    assert read_header(str(longer)) == read_header(str(path))
    np.testing.assert_array_equal(open_raster(longer), open_raster(path))


@pytest.mark.parametrize('shape', [(64, 80), (64, 80, 3)])
@pytest.mark.parametrize('suffix', ['.png', '.tif'])
def test_twelve_bits_in_a_sixteen_bit_file_are_noted_and_not_black(tmp_path, shape, suffix):
    write_csv(tmp_path, {'train': TRAIN})
    (tmp_path / 'images/a.jpg').unlink()
    path, values = tmp_path / f'images/a{suffix}', np.zeros(shape, np.uint16)
    values[:32], values[32:48] = 4000, 1000
    cv2.imwrite(str(path), values)
    assert found(load_data(tmp_path).findings, 'deep_image') == str(path)
    with pytest.warns(UserWarning, match='stretched'):
        assert open_raster(path)[:, :][[0, 40, 60], 0].tolist() == [[255] * 3, [64] * 3, [0] * 3]


@pytest.mark.parametrize('suffix', ['.png', '.tif', '.jp2'])
def test_a_full_sixteen_bits_give_their_top_eight(tmp_path, suffix):
    values = np.random.default_rng(0).integers(0, 1 << 16, (40, 50, 3), np.uint16)
    lossless = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == '.jp2')
    cv2.imwrite(str(tmp_path / f'a{suffix}'), values, lossless)
    assert read_header(str(tmp_path / f'a{suffix}')).deep
    np.testing.assert_array_equal(open_raster(tmp_path / f'a{suffix}'), values[..., ::-1] >> 8)


@pytest.mark.parametrize('suffix', ['.jpg', '.png'])
@pytest.mark.parametrize('mode', ['RGB', 'L'])
def test_ordinary_files_give_the_pixels_of_stock(tmp_path, suffix, mode):
    path = write_image(tmp_path / f'a{suffix}')
    Image.open(path).convert(mode).save(path)
    np.testing.assert_array_equal(
        LoadOrientedImage()(dict(img_path=path))['img'], mmcv.imread(path)
    )


@pytest.mark.parametrize(
    'suffix', ['.avif', '.jp2', '.mpo', '.gif', '.tga', '.pcx', '.ppm', '.qoi']
)
def test_whatever_pillow_opens_is_checked_and_read(tmp_path, suffix):
    skip_unless_pillow_writes(suffix)
    path = tmp_path / f'a{suffix}'
    Image.new('RGB', (40, 30), (204, 102, 51)).save(path)
    assert suffix in IMAGE_SUFFIXES and read_header(str(path)).stored == (40, 30)
    np.testing.assert_allclose(open_raster(path), np.full((30, 40, 3), (204, 102, 51)), atol=3)


@pytest.mark.parametrize('suffix', ['.png', '.tif', '.webp', '.tga'])
def test_alpha_leaves_the_colours_alone(tmp_path, suffix):
    Image.new('RGBA', (8, 8), (230, 60, 40, 60)).save(tmp_path / f'a{suffix}', lossless=True)
    assert (open_raster(tmp_path / f'a{suffix}')[:, :] == (230, 60, 40)).all()


def test_postscript_is_not_handed_to_another_program(tmp_path):
    Image.new('RGB', (8, 8)).save(tmp_path / 'a.png', 'EPS')
    with pytest.raises(UserError, match='not an image in a known format'):
        open_raster(tmp_path / 'a.png')


def png_that_claims(path, side):
    content = bytearray(write_image(path).read_bytes())
    content[16:24] = struct.pack('>II', side, side)
    content[29:33] = struct.pack('>I', zlib.crc32(content[12:29]))
    return str(write(path, bytes(content)))


def test_limit_on_pixels_admits_aerial_images(tmp_path):
    pillows_limit = Image.MAX_IMAGE_PIXELS
    assert read_header(png_that_claims(tmp_path / 'a.png', 29_000)).stored == (29_000, 29_000)
    with pytest.raises(UserError, match='a.png is 40000 x 40000, over the limit'):
        open_raster(png_that_claims(tmp_path / 'a.png', 40_000))
    assert pillows_limit == Image.MAX_IMAGE_PIXELS
