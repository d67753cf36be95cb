"""Checking and decoding image files, the same way for training and for prediction."""

import io
import os
import threading
from dataclasses import dataclass
from typing import BinaryIO

import mmcv
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from retina_plugin.data import limits
from retina_plugin.errors import UserError

Size = tuple[int, int]  # Width and height.

# What counts as an image in a folder. A file that is named outright may have any suffix.
IMAGE_SUFFIXES = (
    *('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.jfif', '.jpe', '.mpo', '.avif'),
    *('.jp2', '.j2k', '.jpf', '.jpx', '.gif', '.apng', '.pbm', '.pgm', '.ppm', '.pnm', '.pfm'),
    *('.tga', '.pcx', '.qoi', '.dib', '.dds', '.sgi', '.ras', '.psd', '.btf', '.gtiff'),
)

_DECODED_TWICE = 25_000_000  # Pixels. A larger compressed TIFF has only its length checked.
_PILLOW_LIMIT = threading.Lock()
_AS_STORED = {'color': 'color_ignore_orientation', 'grayscale': 'grayscale_ignore_orientation'}


class DamagedImage(UserError):
    """The file is there, but holds no whole image."""


@dataclass(frozen=True)
class Header:
    """What a file says about its pixels."""

    stored: Size
    orientation: int  # EXIF's 1 to 8. From 5 on, width and height swap.
    sixteen_bit: bool

    def orientation_for(self, declared: Size | None) -> int:
        """The displayed orientation, unless only the stored one fits the declared size."""
        width, height = self.stored
        only_stored_fits = self.orientation >= 5 and width != height and declared == self.stored
        return 1 if only_stored_fits else self.orientation

    def size_for(self, declared: Size | None) -> Size:
        width, height = self.stored
        return (height, width) if self.orientation_for(declared) >= 5 else self.stored


def read_image(path: str | os.PathLike[str], declared: Size | None = None) -> np.ndarray:
    """(H, W, 3) uint8 RGB, as displayed unless only the stored pixels fit `declared`.

    Raises:
        UserError: The file is missing, damaged or past the limit on pixels.
    """
    return np.ascontiguousarray(decode_file(path, declared)[..., ::-1])


def decode_file(
    path: str | os.PathLike[str],
    declared: Size | None = None,
    color_type: str = 'color',
    backend: str = 'cv2',
) -> np.ndarray:
    """As `read_image`, but with the channel order and options of `mmcv.imfrombytes`."""
    try:
        with open(path, 'rb') as file:
            header = _read_header(file, path)
            file.seek(0)
            content = file.read()
    except OSError as error:
        raise UserError(f'Could not read the image {path}: {error.strerror}.') from error
    pixels = mmcv.imfrombytes(content, _AS_STORED.get(color_type, color_type), backend=backend)
    if pixels is None:
        raise DamagedImage(f'{path} could not be decoded. Save it again as JPEG or PNG.')
    orientation = header.orientation_for(declared) if color_type in _AS_STORED else 1
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def read_header(path: str) -> Header:
    """Check that the image is whole, without decoding it where its format allows.

    Raises:
        OSError: It can't be opened.
        DamagedImage: It is empty, truncated or not an image.
        UserError: It is past the limit on pixels.
    """
    with open(path, 'rb') as file:
        return _read_header(file, path)


def is_nearly_black(path: str) -> bool:
    """Whether a 16-bit file holds 14 bits or fewer, so that its top 8 are nearly all zero."""
    return bool(decode_file(path).max() < 64)


def _read_header(file: BinaryIO, path: str | os.PathLike[str]) -> Header:
    start = file.read(32)
    if not start:
        raise DamagedImage(f'{path} is empty.')
    try:
        image = _open(file)
        if image.width * image.height > limits.MAX_PIXELS:
            raise UserError(
                f'{path} is {image.width} x {image.height}, over the limit of '
                f'{limits.MAX_PIXELS:,} pixels an image. Cut it into tiles.'
            )
        header = Header(image.size, _orientation(image), _is_sixteen_bit(image, start))
        _check_whole(image, file)
    except UserError:
        raise
    except UnidentifiedImageError as error:
        raise DamagedImage(f'{path} is not an image in a known format.') from error
    except Exception as error:  # Each of Pillow's parsers has its own ways to fail.
        raise DamagedImage(f'{path} is truncated or damaged ({error}).') from error
    return header


def _open(file: BinaryIO) -> Image.Image:
    # Pillow's own limit is below the size of aerial images, and can only be set globally.
    with _PILLOW_LIMIT:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(file)
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


def _orientation(image: Image.Image) -> int:
    # A TIFF has no such entry: both libraries always turn it, and `size` already says so.
    if not image.info.get('exif'):
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info['exif'])
        orientation = int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo with a garbled tag as stored.
        return 1
    return orientation if orientation in range(1, 9) else 1


def _is_sixteen_bit(image: Image.Image, start: bytes) -> bool:
    if image.format == 'PNG':
        return start[24] == 16  # Pillow calls 16-bit colour plain 'RGB'.
    return 16 in getattr(image, 'tag_v2', {}).get(ExifTags.Base.BitsPerSample, ())


def _check_whole(image: Image.Image, file: BinaryIO) -> None:
    """Raise if the pixels are cut short, which OpenCV may fill with grey without a word."""
    if image.format == 'PNG':
        image.verify()
    elif image.format == 'TIFF':
        tags = image.tag_v2  # type: ignore[attr-defined]
        if max(tags.get(ExifTags.Base.BitsPerSample, (1,))) > 16:
            raise DamagedImage(f'{file.name} has over 16 bits a sample. Save it with 8 or 16.')
        starts = tags.get(ExifTags.Base.StripOffsets) or tags[ExifTags.Base.TileOffsets]
        lengths = tags.get(ExifTags.Base.StripByteCounts) or tags[ExifTags.Base.TileByteCounts]
        if max(map(sum, zip(starts, lengths))) > file.seek(0, io.SEEK_END):
            raise EOFError('it ends before its last strip')
        if image.info.get('compression') != 'raw' and image.width * image.height <= _DECODED_TWICE:
            image.load()  # OpenCV decodes garbled strips as black.
    elif image.format in ('JPEG', 'MPO'):
        file.seek(-2, io.SEEK_END)
        if file.read() != b'\xff\xd9':  # Cut short, or a phone has appended something.
            file.seek(0)
            content = file.read()
            # A download that stopped early can leave zeros, which decode without an error.
            if content.endswith(bytes(16)) and content.rfind(b'\xff\xd9') < content.rfind(
                b'\xff\xda'
            ):
                raise EOFError('its pixels give way to zeros')
            image.load()
    else:
        image.load()
