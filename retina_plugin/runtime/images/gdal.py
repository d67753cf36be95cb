"""Opening a local image file with GDAL, which would otherwise follow a file to other places.

Import this where it is used: loading GDAL takes a while, and most images don't need it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import rasterio
from rasterio.io import DatasetReader
from rasterio.session import DummySession

from retina_plugin.errors import UserError

# Formats that hold their own pixels. Others, such as VRT, can name any file or address.
_DRIVERS = ['GTiff', 'JP2OpenJPEG', 'JPEG', 'PNG', 'BMP', 'GIF', 'WEBP', 'PNM', 'SGI', 'TGA']


class _Name(str):
    def encode(self, *args: object, **kwargs: object) -> bytes:
        return os.fsencode(str(self))  # rasterio would refuse a name that is not UTF-8.


class _Unplaced(DatasetReader):
    def read_transform(self) -> tuple[int, ...]:
        return 0, 1, 0, 0, 0, 1  # rasterio would warn of every image that is not a map.


@contextmanager
def open_pixels(path: str, page_at: int | None = None) -> Iterator[DatasetReader]:
    """A file for its pixels. No file beside it is looked at. Closing it empties GDAL's cache.

    Args:
        page_at: Where a TIFF's page starts, in bytes, if it is not the first.
    """
    name = _Name((f'GTIFF_DIR:off:{page_at}:' if page_at else '') + os.path.abspath(path))
    alone = dict(GDAL_DISABLE_READDIR_ON_OPEN='EMPTY_DIR', GDAL_PAM_ENABLED=False)
    with (
        rasterio.Env(DummySession(), GTIFF_DIRECT_IO=True, **alone),
        _Unplaced(name, driver=_DRIVERS, GEOREF_SOURCES='NONE') as file,
    ):
        if file.get_tag_item('OVERVIEW_FILE', 'OVERVIEWS'):
            raise UserError(
                f'{path} names another file for its overviews, which GDAL would open. Save a '
                'copy without them, with `gdal_translate`.'
            )
        yield file


@contextmanager
def open_map(path: str) -> Iterator[DatasetReader]:
    """A file for its georeference, which may be in a world file or an .aux.xml file beside it."""
    with (
        rasterio.Env(DummySession()),
        DatasetReader(_Name(os.path.abspath(path)), driver=_DRIVERS) as file,
    ):
        yield file
