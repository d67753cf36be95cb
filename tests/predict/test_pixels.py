import numpy as np
import pytest
from helpers.deploy import picture
from PIL import Image

from retina_plugin.data.images import read_image
from retina_plugin.errors import UserError
from retina_plugin.predict import pixels


@pytest.fixture(autouse=True)
def every_image_is_huge(monkeypatch):
    monkeypatch.setattr(pixels, '_HUGE', 1)


@pytest.mark.parametrize('orientation', [1, 3, 6])
@pytest.mark.parametrize('mode', ['RGB', 'L'])
@pytest.mark.parametrize('name', ['a.jpg', 'a.png', 'a.tif', 'a.webp', 'ü.png'])
def test_a_huge_file_gives_the_pixels_that_training_sees(tmp_path, name, mode, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture(0, 40, 600)).convert(mode).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(pixels.as_rgb(tmp_path / name), read_image(tmp_path / name))


@pytest.mark.filterwarnings('ignore:Corrupt EXIF')
@pytest.mark.parametrize('damage', ['cut', 'unknown to OpenCV'])
def test_a_huge_file_that_cannot_be_decoded_is_named(tmp_path, damage):
    path = tmp_path / 'a.tif'
    kind = 'PCX' if damage == 'unknown to OpenCV' else 'TIFF'
    Image.fromarray(picture(0)).save(path, kind, compression='tiff_adobe_deflate')
    if damage == 'cut':
        path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match='a.tif'):
        pixels.as_rgb(path)
