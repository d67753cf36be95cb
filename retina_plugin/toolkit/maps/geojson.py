"""Detections as a layer for a map, in GeoJSON as RFC 7946 has it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.warp import transform_geom

from retina_plugin.data.labels.readers.layer import ALSO_IN
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.messages import counted, warn
from retina_plugin.progress import in_threads
from retina_plugin.runtime.images.georeference import LON_LAT, Georeference, read_georeference
from retina_plugin.runtime.results import json_bytes, json_list
from retina_plugin.toolkit.maps.ground import corners, join
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.exif import Shot, read_shot
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.prediction import Prediction, Writer
from retina_plugin.toolkit.predict.writers import class_columns

Feature = dict[str, Any]
_AROUND_180 = '+proj=eqc +lon_0=180 +datum=WGS84'
_DECIMALS = 9  # A tenth of a millimetre, since a drone's pixel can be a few millimetres.


def locate(sources: Sequence[Input]) -> dict[Input, Georeference]:
    """The georeference of each image that has one.

    Raises:
        UserError: An image has none that leads to longitude and latitude. Among photos with GPS
            positions that is no error, since a camera does not always have a fix.
    """
    places = {}
    first_error = None
    for source, found in zip(sources, in_threads('Locating', _place_or_error, sources, 1)):
        if isinstance(found, Georeference):
            places[source] = found
        elif first_error is None:
            first_error = found
    photos = (source for source in sources if source not in places)
    if first_error and not any(_has_position(read_shot(photo.path)) for photo in photos):
        raise UserError(f'{first_error} No photo has a GPS position either.')
    return places


def _place_or_error(source: Input) -> Georeference | UserError:
    try:
        place = read_georeference(source.path)
        _, latitude = place.to_lonlat(np.array([place.width, place.height]) / 2)
    except UserError as error:
        return error
    if not abs(latitude) <= 90:
        return UserError(f"{place.path}'s coordinates don't fit its system, {place.crs}.")
    return place


def _has_position(shot: Shot | None) -> bool:
    return shot is not None and shot.latitude is not None


@contextmanager
def geojson_writer(
    path: Path,
    places: Mapping[Input, Georeference],
    same_object: float,
    discount: Callable[[Sequence[str]], None],
) -> Iterator[Writer]:
    """A point for each photo with a GPS position, and a polygon for each object on a map.

    `images` says where the maps are, for reading the layer back.

    Args:
        same_object: The IoU above which boxes of two classes are one object.
        discount: Is given the class of each detection that was joined to another image's.
    """
    on_maps: dict[Input, Detections] = {}
    left_out: list[str] = []

    def write(prediction: Prediction) -> None:
        if prediction.source in places:
            on_maps[prediction.source] = replace(prediction.found, unsure=None)
        elif _has_position(prediction.shot):
            extend([_point(prediction)])
        else:
            left_out.append(prediction.source.name)

    with atomic_write(path) as file:
        file.write(b'{"type": "FeatureCollection",\n"features": ')
        with json_list(file) as extend:
            yield write
            extend(_polygons(on_maps, places, same_object, discount))
        images = {source.name: source.path for source in on_maps}
        file.write(b',\n"images": ' + json_bytes(images) + b'}\n')
    if left_out:
        warn(
            f'{path.name} leaves out {counted(len(left_out), "image")} with no GPS position or '
            f'georeference, such as {left_out[0]}.'
        )


def _point(prediction: Prediction) -> Feature:
    """Where the camera stood, with the count of each class."""
    shot = prediction.shot
    assert shot
    about: dict[str, Any] = dict(file_name=prediction.source.name, taken_at=shot.taken_at)
    columns = class_columns(prediction.found.classes, others=about)
    about.update(zip(columns, prediction.counts()))
    geometry = dict(type='Point', coordinates=[shot.longitude, shot.latitude])
    return dict(type='Feature', properties=about, geometry=geometry)


def _polygons(
    on_maps: Mapping[Input, Detections],
    places: Mapping[Input, Georeference],
    same_object: float,
    discount: Callable[[Sequence[str]], None],
) -> Iterator[Feature]:
    sources = list(on_maps)
    joined = join([places[source] for source in sources], list(on_maps.values()), same_object)
    for (source, found), (boxes, kept, others) in zip(on_maps.items(), joined):
        names = found.names
        discount([name for name, stays in zip(names, kept) if not stays])
        rows = np.flatnonzero(kept).tolist()
        for row, ring in zip(rows, places[source].to_lonlat(corners(boxes[rows]))):
            score = round(float(found.scores[row]), 6)
            about: dict[str, Any] = {'file_name': source.name, 'class': names[row], 'score': score}
            if row in others:
                about[ALSO_IN] = [sources[image].name for image in others[row]]
            yield dict(type='Feature', properties=about, geometry=_geometry(ring))


def _geometry(points: np.ndarray) -> dict[str, Any]:
    """(4, 2) corners as a ring, or as two where they span the antimeridian."""
    ring = np.c_[np.unwrap(points[:, 0], period=360), points[:, 1]]
    ring[:, 0] -= (ring[:, 0].min() + 180) // 360 * 360
    outlines = [ring]
    if ring[:, 0].max() > 180:
        # GDAL cuts a polygon only on its way out of a projection.
        whole = transform_geom(LON_LAT, _AROUND_180, shapely.Polygon(ring))
        cut = transform_geom(_AROUND_180, LON_LAT, whole)
        parts = shapely.get_parts(shapely.geometry.shape(cut))
        outlines = [shapely.get_coordinates(part) for part in parts]
    polygons = [[_counter_clockwise(outline)] for outline in outlines]
    if len(polygons) == 1:
        return dict(type='Polygon', coordinates=polygons[0])
    return dict(type='MultiPolygon', coordinates=polygons)


def _counter_clockwise(outline: np.ndarray) -> list[list[float]]:
    """The closed ring through (N, 2) points."""
    ring = shapely.linearrings(outline)
    points = shapely.get_coordinates(ring).round(_DECIMALS)
    return (points if shapely.is_ccw(ring) else points[::-1]).tolist()
