"""Detections as a layer for a map, in GeoJSON as RFC 7946 has it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from retina_plugin.data.labels.readers.layer import ALSO_IN
from retina_plugin.errors import UserError
from retina_plugin.files import atomic_write
from retina_plugin.runtime.images.georeference import Georeference, read_georeference
from retina_plugin.toolkit.maps.ground import corners, join
from retina_plugin.toolkit.predict.detections import Detections
from retina_plugin.toolkit.predict.inputs import Input
from retina_plugin.toolkit.predict.writers import Prediction, Writer, json_bytes, json_list

_DECIMALS = 9  # A tenth of a millimetre, since a drone's pixel can be a few millimetres.


def locate(inputs: Sequence[Input]) -> dict[Input, Georeference]:
    """Each image's georeference.

    Raises:
        UserError: One has none, or none that leads to longitude and latitude.
    """
    places = {each: read_georeference(each.path) for each in inputs}
    for place in places.values():
        if not abs(place.to_lonlat(np.array([place.width, place.height]) / 2)[1]) <= 90:
            raise UserError(f"{place.path}'s coordinates don't fit its system, {place.crs}.")
    return places


@contextmanager
def geojson_writer(
    path: Path,
    places: Mapping[Input, Georeference],
    same_object: float,
    discount: Callable[[Sequence[str]], None],
) -> Iterator[Writer]:
    """A polygon for each object. `images` says where the images are, for reading it back.

    Args:
        same_object: The IoU above which boxes of two classes are one object.
        discount: Is given the class of each detection that was joined to another image's.
    """
    sources: list[Input] = []
    seen: list[Detections] = []

    def note(prediction: Prediction) -> None:
        sources.append(prediction.source)
        seen.append(replace(prediction.found, unsure=None))

    def features() -> Iterator[dict[str, Any]]:
        joined = join([places[source] for source in sources], seen, same_object)
        for source, found, (boxes, kept, others) in zip(sources, seen, joined):
            names, rows = found.names, np.flatnonzero(kept).tolist()
            discount([name for name, stays in zip(names, kept) if not stays])
            for row, ring in zip(rows, places[source].to_lonlat(corners(boxes[rows]))):
                score = round(float(found.scores[row]), 6)
                about: dict[str, Any] = {
                    'file_name': source.name,
                    'class': names[row],
                    'score': score,
                }
                if row in others:
                    about[ALSO_IN] = [sources[image].name for image in others[row]]
                yield dict(type='Feature', properties=about, geometry=_geometry(ring))

    yield note
    with atomic_write(path) as file:
        file.write(b'{"type": "FeatureCollection",\n"features": ')
        with json_list(file) as extend:
            extend(features())
        images = {source.name: source.path for source in sources}
        file.write(b',\n"images": ' + json_bytes(images) + b'}\n')


def _geometry(points: np.ndarray) -> dict[str, Any]:
    """(4, 2) corners as a counter-clockwise ring, or as two where they span the antimeridian."""
    ring = np.c_[np.unwrap(points[:, 0], period=360), points[:, 1]]
    ring[:, 0] -= (ring[:, 0].min() + 180) // 360 * 360
    (x1, y1), (x2, y2) = ring[2] - ring[0], ring[3] - ring[1]
    ring = ring if x1 * y2 > x2 * y1 else ring[::-1]
    if ring[:, 0].max() <= 180:
        return dict(type='Polygon', coordinates=[_closed(ring)])
    halves = _half(ring, -1), _half(ring, 1) - [360, 0]
    return dict(type='MultiPolygon', coordinates=[[_closed(half)] for half in halves])


def _half(ring: np.ndarray, side: int) -> np.ndarray:
    """The part of a convex ring that is west (-1) or east (1) of longitude 180."""
    points = []
    for start, end in zip(ring, np.roll(ring, -1, axis=0)):
        here, there = side * (start[0] - 180), side * (end[0] - 180)
        if here >= 0:
            points.append(start)
        if here * there < 0:
            points.append(start + (end - start) * here / (here - there))
    return np.array(points)


def _closed(ring: np.ndarray) -> list[list[float]]:
    return np.r_[ring, ring[:1]].round(_DECIMALS).tolist()
