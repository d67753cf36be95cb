import struct
import zlib

import cv2
import numpy as np
import pytest
from helpers.datasets import PIPELINE, TRAIN, found, write, write_coco, write_csv, write_image
from PIL import Image, ImageOps

from retina_plugin.data import RetinaDataset, load_data
from retina_plugin.data.images import read_header, read_image
from retina_plugin.errors import UserError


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
    np.testing.assert_allclose(read_image(path), np.asarray(expected), atol=2)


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
    np.testing.assert_allclose(read_image(tmp_path / 'a.jpg'), picture.convert('RGB'), atol=3)


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.bmp', '.tif', '.webp'])
@pytest.mark.filterwarnings('ignore:Corrupt EXIF')
@pytest.mark.parametrize('share', [0, 0.001, 0.6])
def test_truncated_files_are_named(tmp_path, suffix, share):
    path = write_image(tmp_path / f'a{suffix}')
    write(path, path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(UserError, match=path.name):
        read_image(path)


def test_bytes_after_the_end_of_a_jpeg_are_harmless(tmp_path):
    path = write_image(tmp_path / 'a.jpg')
    longer = write(tmp_path / 'b.jpg', path.read_bytes() + b'a motion photo')
    np.testing.assert_array_equal(read_image(longer), read_image(path))


@pytest.mark.parametrize('shape', [(64, 80), (64, 80, 3)])
@pytest.mark.parametrize('suffix', ['.png', '.tif'])
def test_twelve_bits_in_a_sixteen_bit_file_get_a_warning(tmp_path, shape, suffix):
    write_csv(tmp_path, {'train': TRAIN})
    for stem, value in (('a', 4095), ('b', 60000)):
        (tmp_path / f'images/{stem}.jpg').unlink()
        cv2.imwrite(str(tmp_path / f'images/{stem}{suffix}'), np.full(shape, value, np.uint16))
    assert found(load_data(tmp_path).findings, 'dark_image') == str(tmp_path / f'images/a{suffix}')


def png_that_claims(path, side):
    content = bytearray(write_image(path).read_bytes())
    content[16:24] = struct.pack('>II', side, side)
    content[29:33] = struct.pack('>I', zlib.crc32(content[12:29]))
    return str(write(path, bytes(content)))


def test_limit_on_pixels_admits_aerial_images(tmp_path):
    pillows_limit = Image.MAX_IMAGE_PIXELS
    assert read_header(png_that_claims(tmp_path / 'a.png', 29_000)).stored == (29_000, 29_000)
    with pytest.raises(UserError, match='a.png is 40000 x 40000, over the limit'):
        read_image(png_that_claims(tmp_path / 'a.png', 40_000))
    assert pillows_limit == Image.MAX_IMAGE_PIXELS
