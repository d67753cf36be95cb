"""Every format that is decoded whole. Pillow reads the header, and most formats' pixels."""

import io
import math
import threading
from collections.abc import Iterator
from typing import BinaryIO
from unittest.mock import patch

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from retina_plugin.runtime.images.values import (
    DamagedImage,
    Header,
    InMemory,
    Page,
    naming_damage,
    refuse_too_many_pixels,
)

_PILLOW_LIMIT = threading.Lock()
_JPEG = ('JPEG', 'MPO')
# OpenCV gives the pixels of stock MMDetection, and all 16 bits of a colour. Pillow keeps 8.
_BY_OPENCV = (*_JPEG, 'PNG', 'JPEG2000')
_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
_NO_PICTURES = ('EPS', 'WMF', 'MPEG', 'BUFR', 'GRIB', 'HDF5')  # They need another program.
# Other formats' further pictures are previews, depth maps, layers or a stereo pair's other half.
_ANIMATIONS = ('GIF', 'PNG', 'WEBP', 'AVIF')
_SCAN, _END = b'\xff\xda', b'\xff\xd9'  # A JPEG's markers.


class Picture:
    """An image in an open file. It has three bands, as grey is repeated and alpha is dropped.

    Raises:
        DamagedImage: It is not an image, here or when it is checked or decoded.
        UserError: It is past the limit on pixels.
    """

    colours = 3

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path, self._file = path, file
        # Pillow's own limit is below the size of aerial images, and can only be set globally.
        with naming_damage(path), _PILLOW_LIMIT, patch.object(Image, 'MAX_IMAGE_PIXELS', None):
            try:
                image = self._image = _open(file)
                if image.format in _NO_PICTURES:
                    raise UnidentifiedImageError
            except UnidentifiedImageError as error:
                raise DamagedImage(f'{path} is not an image in a known format.') from error
            refuse_too_many_pixels(path, image.size, 'Save it as a tiled TIFF, and use --tile.')
            deep, has_frames = _is_deep(path, image), _is_animation(image)
            self.header = Header.of(image.size, _orientation(image), deep, has_frames)
        self.shape = image.height, image.width, 3

    def check(self) -> None:
        """Raise if the pixels are cut short, without decoding them where the format allows."""
        with naming_damage(self.path):
            self._file.seek(-2, io.SEEK_END)
            if self._image.format == 'PNG':
                self._image.verify()
            elif self._image.format not in _JPEG or self._file.read() != _END:
                self.samples(1)

    def samples(self, turn: int) -> InMemory:
        """Its grey or RGB values, decoded now, in that orientation."""
        with naming_damage(self.path):
            if self._image.format not in _BY_OPENCV:
                return InMemory(values_of(self._image)).turned(turn)
            self._file.seek(0)
            content = self._file.read()
            # A download that stopped early can leave zeros, which decode without an error.
            zeros = self._image.format in _JPEG and content.endswith(bytes(16))
            if zeros and content.rfind(_END) < content.rfind(_SCAN):
                raise EOFError('its pixels give way to zeros')
            if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), _FLAGS)) is None:
                raise EOFError('its pixels could not be decoded')
            return InMemory(pixels[..., ::-1]).turned(turn)

    def pages(self) -> Iterator[Page]:
        """Each frame of an animation in turn, as a browser composes it."""
        frames, time = ImageSequence.Iterator(self._image), 0
        with naming_damage(self.path):
            if self._image.info.get('default_image'):  # An APNG's stand-in for old viewers.
                next(frames)
            for frame in frames:
                yield Page(InMemory(values_of(frame)).turned(self.header.orientation), time / 1000)
                time += frame.info.get('duration', 0)

    def held_bytes(self, tile: int, turn: int) -> int:
        """What `samples` keeps decoded, which is all of it."""
        return math.prod(self.shape) * (2 if self.header.deep else 1)


def values_of(image: Image.Image) -> np.ndarray:
    """A PIL image's (H, W) values if they are wider than a byte, and otherwise its RGB bytes."""
    if image.mode.startswith(('I', 'F')):
        values = np.asarray(image)
        return values.astype(values.dtype.newbyteorder('='), copy=False)
    if image.mode == 'P':  # Pillow warns if a palette's transparency is dropped in one step.
        image = image.convert('RGBA')
    return np.array(image if image.mode == 'RGB' else image.convert('RGB'))


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(4)
        if file.read(4) != b'ftyp':
            raise
    from pi_heif import HeifImageFile  # Registering it would change Pillow for the caller too.

    file.seek(0)
    return HeifImageFile(file)  # It turns the pixels itself, and resets their EXIF tag.


def _is_animation(image: Image.Image) -> bool:
    return image.format in _ANIMATIONS and getattr(image, 'is_animated', False)


def _orientation(image: Image.Image) -> object:
    exif = Image.Exif()  # `getexif` would decode a PNG.
    try:
        exif.load(image.info.get('exif', b''))
        return exif.get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a photo with a garbled tag as stored.
        return None


def _is_deep(path: str, image: ImageFile.ImageFile) -> bool:
    """Whether a sample has over 8 bits. Pillow's mode says so only if the image is grey."""
    if image.format == 'JPEG2000':
        from retina_plugin.runtime.images.gdal import open_pixels

        with open_pixels(path) as file:
            return file.dtypes[0] != 'uint8'
    if image.format == 'PNG':
        return ';16' in str(image.tile[0][3])  # How the pixels are stored, such as 'RGB;16B'.
    return image.mode.startswith(('I', 'F'))
