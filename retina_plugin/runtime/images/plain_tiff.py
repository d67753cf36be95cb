"""An ordinary TIFF or GeoTIFF, read whole by OpenCV, for a bundle that has no GDAL."""

import math
import os
from collections.abc import Iterator
from typing import BinaryIO

from retina_plugin.errors import UserError
from retina_plugin.optional import missing
from retina_plugin.runtime.images.photos import decode
from retina_plugin.runtime.images.tags import ORIENTATION, Directory, directories
from retina_plugin.runtime.images.values import (
    Header,
    InMemory,
    Page,
    all_bands_are,
    naming_damage,
)

_CLASSIC = (b'II*\0', b'MM\0*')  # How a TIFF starts, if it is not a BigTIFF.
_MOST_PIXELS = 250_000_000  # A larger file is better read by windows.

# Tags.
_SUBFILE_TYPE = 254
_WIDTH = 256
_HEIGHT = 257
_BITS = 258
_COMPRESSION = 259
_PHOTOMETRIC = 262
_SAMPLE_FORMAT = 339
_NO_DATA = 42113  # GDAL's.
_LAYOUT = {_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLE_FORMAT}

_OVERVIEW = (1,)  # As a subfile's type.
_GREY_OR_RGB = (((1,), (8,)), ((2,), (8, 8, 8)))  # The photometric tag and the bits.
_LOSSLESS = (1, 5, 8, 32773, 32946)  # None, LZW, Deflate, PackBits and Deflate's old number.


class PlainTiff:
    """One upright page of 8-bit grey or RGB, in which OpenCV finds the same pixels as GDAL.

    Raises:
        DamagedImage: It is cut short or garbled, here or when it is decoded.
        UserError: It is any other TIFF. The message names the libraries that read those.
    """

    colours = 3

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        file.seek(0)
        is_classic = file.read(4) in _CLASSIC
        if not is_classic or os.path.getsize(path) > 3 * _MOST_PIXELS:
            raise _needs_gdal(path, 'is too large to read whole')
        file.seek(0)
        self._content = file.read()
        with naming_damage(path):
            wanted = {*_LAYOUT, _SUBFILE_TYPE, ORIENTATION, _NO_DATA}
            first, *later = directories(self._content, wanted)
            size = first[_WIDTH][0], first[_HEIGHT][0]
            self._no_data = float(first.get(_NO_DATA, (b'nan',))[0].rstrip(b'\0'))
        if math.prod(size) > _MOST_PIXELS:
            raise _needs_gdal(path, 'is too large to read whole')
        if not _is_plain(first):
            raise _needs_gdal(path, 'is not upright 8-bit grey or RGB, compressed without loss')
        has_more = any(directory.get(_SUBFILE_TYPE) != _OVERVIEW for directory in later)
        if has_more or os.path.isfile(f'{path}.msk'):
            raise _needs_gdal(path, 'has a mask or several pages')
        self.header = Header(size, orientation=1, deep=False)
        self.shape = size[1], size[0], 3

    def check(self) -> None:
        """Raise DamagedImage if its pixels are garbled."""
        self.samples(1)

    def samples(self, turn: int) -> InMemory:
        """Its RGB values, decoded now. No data is where every band has GDAL's value for that."""
        with naming_damage(self.path):
            values = decode(self._content)
        if math.isnan(self._no_data):
            return InMemory(values)
        return InMemory(values, all_bands_are(values, self._no_data))

    def pages(self) -> Iterator[Page]:
        yield Page(self.samples(1))

    def held_bytes(self, tile: int, turn: int) -> int:
        return math.prod(self.shape)


def _is_plain(tags: Directory) -> bool:
    return (
        (tags.get(_PHOTOMETRIC), tags.get(_BITS)) in _GREY_OR_RGB
        and set(tags.get(_SAMPLE_FORMAT, (1,))) == {1}  # Whole numbers with no sign.
        and tags.get(_COMPRESSION, (1,))[0] in _LOSSLESS
        and tags.get(ORIENTATION, (1,)) == (1,)
    )


def _needs_gdal(path: str, reason: str) -> UserError:
    return missing('rasterio', f'{path} {reason}, so it')
