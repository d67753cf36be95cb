import io

import cv2
import numpy as np
import pytest
from helpers.deploy import picture
from PIL import Image, ImageOps

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.images.resizing import ResizeRule
from retina_plugin.runtime.view import View
from retina_plugin.toolkit.predict import pixels


@pytest.mark.parametrize('orientation', [1, 3, 6])
@pytest.mark.parametrize('mode', ['RGB', 'L'])
@pytest.mark.parametrize('name', ['a.jpg', 'a.png', 'a.tif', 'a.webp', 'ü.png'])
def test_a_file_gives_the_pixels_that_pillow_displays(tmp_path, name, mode, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture(0, 40, 600)).convert(mode).save(tmp_path / name, exif=exif)
    # From bytes, as Pillow scrambles a turned grey TIFF when it maps the file.
    opened = Image.open(io.BytesIO((tmp_path / name).read_bytes()))
    expected = ImageOps.exif_transpose(opened).convert('RGB')
    np.testing.assert_array_equal(pixels.open_image(tmp_path / name).read()[0], expected)


@pytest.mark.filterwarnings('ignore:Corrupt EXIF')
@pytest.mark.parametrize('name', ['a.tif', 'a.png', 'a.jpg'])
def test_a_file_that_cannot_be_decoded_is_named(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(picture(0)).save(path, compression='tiff_adobe_deflate')
    path.write_bytes(path.read_bytes()[:1500])
    with pytest.raises(UserError, match=name):
        pixels.open_image(path).read()[0]


def test_an_array_has_its_bands_chosen_and_scaled_as_a_file_would():
    values = np.broadcast_to(np.array([100, 200, 300, 400, 612], np.uint16), (6, 8, 5))
    image = pixels.open_image(values, Input(bands=(5, 2, 1), scaling=(100, 612)))
    assert (image[:, :] == (255, 50, 0)).all()
    with pytest.raises(UserError, match='uint16'):
        pixels.open_image(values, Input(bands=(5, 2, 1)))


@pytest.mark.parametrize('size', [(121, 90), (1, 40), (40, 1)])
@pytest.mark.parametrize('part', [np.s_[:], np.s_[::-1], np.s_[:, ::-1]])
def test_pixels_that_lie_as_bgr_are_resized_as_those_that_lie_as_rgb(size, part):
    strided = picture(0, *size)[part][..., ::-1]
    rule = ResizeRule((64, 48), keep_ratio=False)
    rgb = strided.copy()
    assert (View(pixels.open_image(strided), rule).pixels == cv2.resize(rgb, (64, 48))).all()
    assert (pixels.open_image(strided).overview(30) == pixels.open_image(rgb).overview(30)).all()
