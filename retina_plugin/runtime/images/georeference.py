"""Where an image lies on the Earth, as GDAL reads it."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.runtime.images.decoders import open_file
from retina_plugin.runtime.images.values import Header, turned

LON_LAT = 'OGC:CRS84'  # GeoJSON's: WGS 84, longitude first.


class NotOnAMap(UserError):
    """The image has no georeference."""


@dataclass(frozen=True)
class Georeference:
    """Converts between an image's pixels and a map. Pixel (0, 0) is the image's top left corner.

    Attributes:
        transform: (3, 3) from displayed pixels to `crs`. It may rotate and shear.
    """

    path: str
    width: int
    height: int
    crs: Any
    transform: np.ndarray

    def to_lonlat(self, points: np.ndarray) -> np.ndarray:
        """(..., 2) longitude and latitude of (..., 2) pixel x and y."""
        return self._reprojected(_apply(self.transform, points), self.crs, LON_LAT)

    def boxes_around(self, outlines: Sequence[np.ndarray], crs: str = LON_LAT) -> np.ndarray:
        """(N, 4) xyxy pixels around each outline's (M, 2) points in `crs`, with east before north.

        A map repeats with each turn of the Earth. An outline is put whole on the image's turn.
        """
        lengths = np.array([len(one) for one in outlines])
        starts = np.cumsum(lengths) - lengths
        points = self._reprojected(np.concatenate(outlines), crs, self.crs)
        if turn := self._turn():
            middle = _apply(self.transform, np.array([self.width, self.height]) / 2)[0]
            firsts = points[starts, 0] - np.round((points[starts, 0] - middle) / turn) * turn
            points[:, 0] -= np.round((points[:, 0] - np.repeat(firsts, lengths)) / turn) * turn
        points = _apply(np.linalg.inv(self.transform), points)
        return np.c_[np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)]

    def _turn(self) -> float:
        """The map's x for 360 degrees. A projection has 0, unless the image goes past its edge."""
        if self.crs.is_geographic:
            return round(math.tau / self.crs.units_factor[1], 6)
        corners = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * (self.width, self.height)
        given = _apply(self.transform, corners)
        try:
            back = self._reprojected(self._reprojected(given, self.crs, LON_LAT), LON_LAT, self.crs)
        except UserError:  # A local grid, or corners that are off the Earth.
            return 0
        turn = float(np.abs(back - given)[:, 0].max())
        return turn if 1e7 < turn < math.inf else 0  # The equator has 4e7 metres.

    def _reprojected(self, points: np.ndarray, source: Any, target: Any) -> np.ndarray:
        from rasterio.warp import transform

        xs, ys = np.asarray(points, float).reshape(-1, 2).T
        try:
            return np.transpose(transform(source, target, xs, ys)).reshape(np.shape(points))
        except Exception as error:  # GDAL's errors have no public base class.
            raise UserError(
                f"For {self.path}, coordinates in {source} can't be converted to {target}: {error}"
            ) from error


def read_georeference(path: str | os.PathLike[str]) -> Georeference:
    """From a GeoTIFF's tags, or from the world and .aux.xml files beside another image.

    Raises:
        UserError: The file can't be opened, or it has no georeference.
    """
    from rasterio.errors import NotGeoreferencedWarning, RasterioError

    from retina_plugin.runtime.images.gdal import open_map

    with open_file(path := os.fspath(path)) as image, warnings.catch_warnings():
        warnings.simplefilter('ignore', NotGeoreferencedWarning)
        try:
            with open_map(path) as file:
                crs, transform = file.crs, file.transform
        except RasterioError as error:
            raise UserError(f'Could not read the georeference of {path}: {error}') from error
    if transform.is_identity or transform.is_degenerate:
        raise NotOnAMap(
            f'{path} has no georeference, so its pixels have no place on a map. Use a GeoTIFF. '
            'If it has only control points, run `gdalwarp` on it first.'
        )
    if not crs:
        raise UserError(
            f"{path}'s georeference names no coordinate system. Add one with "
            '`gdal_translate -a_srs EPSG:NUMBER`.'
        )
    matrix = np.reshape(tuple(transform), (3, 3)) @ _to_stored(image.header)
    return Georeference(path, *image.header.size_for(None), crs, matrix)


def _to_stored(header: Header) -> np.ndarray:
    """(3, 3) from displayed pixels to stored ones. GDAL places those, whatever a tag says."""
    width, height = header.stored
    corners = np.array([[(0, 0, 1), (width, 0, 1)], [(0, height, 1), (width, height, 1)]])
    (origin, right), (below, _) = turned(corners, header.orientation)
    across, down = header.size_for(None)
    return np.c_[(right - origin) / across, (below - origin) / down, origin]


def _apply(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.asarray(points, float) @ matrix[:2, :2].T + matrix[:2, 2]
