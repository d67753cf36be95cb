"""The formats that Pillow reads, which is all but JPEG, PNG and TIFF, and every animation."""

import math
import threading
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageSequence, UnidentifiedImageError

from retina_plugin.optional import require
from retina_plugin.runtime.images.photos import TOO_LARGE, decode
from retina_plugin.runtime.images.tags import exif_orientation
from retina_plugin.runtime.images.values import (
    DamagedImage,
    Header,
    InMemory,
    Page,
    naming_damage,
    refuse_too_many_pixels,
)

_PILLOW_LIMIT = threading.Lock()
_NO_PICTURES = ('EPS', 'WMF', 'MPEG', 'BUFR', 'GRIB', 'HDF5')  # They need another program.
# Other formats' further pictures are previews, depth maps, layers or a stereo pair's other half.
_ANIMATIONS = ('GIF', 'PNG', 'WEBP', 'AVIF')


class Picture:
    """An image in an open file. It has three bands, as grey is repeated and alpha is dropped.

    Raises:
        DamagedImage: It is not an image, here or when it is checked or decoded.
        UserError: It is past the limit on pixels.
    """

    colours = 3

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        with naming_damage(path):
            try:
                image = open_lazily(file)
                if image.format in _NO_PICTURES:
                    raise UnidentifiedImageError
            except UnidentifiedImageError as error:
                raise DamagedImage(f'{path} is not an image in a known format.') from error
            refuse_too_many_pixels(path, image.size, TOO_LARGE)
            orientation = exif_orientation(image.info.get('exif') or b'')
            has_frames = image.format in _ANIMATIONS and getattr(image, 'is_animated', False)
            self.header = Header.of(image.size, orientation, _is_deep(path, image), has_frames)
        self._image = image
        self.shape = image.height, image.width, 3

    def check(self) -> None:
        """Raise if the pixels are cut short."""
        self.samples(1)

    def samples(self, turn: int) -> InMemory:
        """Its grey or RGB values, decoded now, in that orientation."""
        with naming_damage(self.path):
            if self._image.format == 'JPEG2000':  # Pillow keeps only 8 bits of a colour.
                self._file.seek(0)
                return InMemory(decode(self._file.read())).turned(turn)
            return InMemory(values_of(self._image)).turned(turn)

    def pages(self) -> Iterator[Page]:
        """Each frame of an animation in turn, as a browser composes it."""
        frames = ImageSequence.Iterator(self._image)
        time = 0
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


def open_lazily(file: BinaryIO) -> ImageFile.ImageFile:
    """A PIL image of any size, HEIC too, whose pixels are not decoded yet."""
    # Pillow's own limit is below the size of aerial images, and can only be set globally.
    with _PILLOW_LIMIT:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return Image.open(file)
        except UnidentifiedImageError:
            file.seek(4)
            if file.read(4) != b'ftyp':
                raise
            file.seek(0)
            # It turns the pixels itself. Registering it would change Pillow for the caller too.
            return require('pi_heif', 'A HEIC photo').HeifImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _is_deep(path: str, image: ImageFile.ImageFile) -> bool:
    """Whether a sample has over 8 bits. Pillow's mode says so only if the image is grey."""
    if image.format != 'JPEG2000':
        return image.mode.startswith(('I', 'F'))
    require('rasterio', f'{path} is a JPEG 2000 file, so it')
    from retina_plugin.runtime.images.gdal import open_pixels

    with open_pixels(path) as file:
        return file.dtypes[0] != 'uint8'
