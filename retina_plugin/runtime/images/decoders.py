"""Which decoder reads an image file, the same for every command."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from PIL.TiffImagePlugin import PREFIXES

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.pictures import Picture
from retina_plugin.runtime.images.values import DamagedImage, Header, Size

if TYPE_CHECKING:
    from retina_plugin.runtime.images.tiff import Tiff

# What counts as an image in a folder. A file that is named outright may have any suffix.
IMAGE_SUFFIXES = (
    *('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp', '.jfif', '.jpe', '.mpo', '.avif'),
    *('.jp2', '.j2k', '.jpf', '.jpx', '.gif', '.apng', '.pbm', '.pgm', '.ppm', '.pnm', '.pfm'),
    *('.tga', '.pcx', '.qoi', '.dib', '.dds', '.sgi', '.ras', '.psd', '.btf', '.gtiff'),
    *('.heic', '.heif', '.hif'),
)


@contextmanager
def open_file(path: str) -> Iterator['Picture | Tiff']:
    """The decoder for a file, going by its content. Raises DamagedImage if it can't be opened."""
    try:
        with open(path, 'rb') as file:
            if not (start := file.read(4)):
                raise DamagedImage(f'{path} is empty.')
            if start in PREFIXES:
                from retina_plugin.runtime.images.tiff import Tiff  # It loads GDAL.

                yield Tiff(path)
            else:
                yield Picture(path, file)
    except OSError as error:
        raise DamagedImage(f'Could not read the image {path}: {error.strerror}.') from error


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
