"""Which decoder reads an image file, the same for every command."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from retina_plugin.errors import UserError
from retina_plugin.optional import require
from retina_plugin.runtime.images.photos import JPEG, PNG, Photo
from retina_plugin.runtime.images.plain_tiff import PlainTiff
from retina_plugin.runtime.images.values import DamagedImage, Decoder, Header, Size

# What counts as an image in a folder. A file that is named outright may have any suffix.
IMAGE_SUFFIXES = (
    *('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.jfif', '.jpe', '.mpo', '.avif'),
    *('.jp2', '.j2k', '.jpf', '.jpx', '.gif', '.apng', '.pbm', '.pgm', '.ppm', '.pnm', '.pfm'),
    *('.tga', '.pcx', '.qoi', '.dib', '.dds', '.sgi', '.ras', '.psd', '.btf', '.gtiff'),
    *('.heic', '.heif', '.hif'),
)
# Each byte order, classic and BigTIFF, and two that some programs write by mistake.
_TIFF = (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+', b'II\0*', b'MM*\0')


@contextmanager
def open_file(path: str) -> Iterator[Decoder]:
    """The decoder for a file, going by its content.

    Raises:
        DamagedImage: It can't be opened.
        UserError: It is too large, or its format needs a library that a bundle does not bring.
    """
    try:
        with open(path, 'rb') as file:
            yield _decoder(path, file)
    except OSError as error:
        raise DamagedImage(f'Could not read the image {path}: {error.strerror}.') from error


def _decoder(path: str, file: BinaryIO) -> Decoder:
    start = file.read(len(PNG))
    if not start:
        raise DamagedImage(f'{path} is empty.')
    if start.startswith((JPEG, PNG)):
        return Photo(path, file)
    if start.startswith(_TIFF):
        try:
            from retina_plugin.runtime.images.tiff import Tiff  # It loads GDAL.
        except ModuleNotFoundError:
            return PlainTiff(path, file)
        return Tiff(path)
    require('PIL', f'{path} is not a JPEG, a PNG or a TIFF, so it')
    from retina_plugin.runtime.images.pictures import Picture

    return Picture(path, file)


def has_frames(path: str) -> bool:
    """Whether it is an animation, or a TIFF of several pages. False if it can't be opened."""
    with suppress(UserError), open_file(path) as image:
        return image.header.has_frames
    return False


def held_bytes(path: str, declared: Size, tile: int) -> int:
    """What an image keeps decoded while it is read by windows of that side."""
    with open_file(path) as image:
        return image.held_bytes(tile, image.header.orientation_for(declared))


def read_header(path: str) -> Header:
    """Check that the image is whole, without decoding it where its format allows.

    Raises:
        DamagedImage: It is missing, unreadable, empty, truncated or not an image.
        UserError: It is past the limit on pixels.
    """
    with open_file(path) as image:
        image.check()
        return image.header
