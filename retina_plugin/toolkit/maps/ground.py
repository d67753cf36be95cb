"""Joining what several georeferenced images show of one object, by its place on the ground.

The rule is that of an image's tiles: two boxes are compared within what both images see. But these
images may differ in scale and direction, so the boxes are polygons, in longitude and latitude.
Over one object, that stretches every area alike.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.georeference import Georeference
from retina_plugin.runtime.merging import SAME_OBJECT, SAME_PART, groups

_REACH = 2  # Pixels by which an image is taken to go on, so that images which only abut overlap.
_EDGE = 0.05  # A box is cut within `_REACH` and this share of its own size from its image's edge.
_RIVALS = 8  # Boxes of earlier images that each is compared with, however many images there are.
_AT_ONCE = 4096  # Boxes whose rivals are looked for.


class Joined(NamedTuple):
    """What becomes of one image's detections.

    Attributes:
        boxes: (N, 4) in its pixels. That of an object which no image shows whole has grown.
        kept: (N,) False where another image's box stands for the object.
        others: By row, the other images in which the object was found.
    """

    boxes: np.ndarray
    kept: np.ndarray
    others: dict[int, list[int]]


def corners(boxes: np.ndarray) -> np.ndarray:
    """(N, 4, 2) going down from the top left, of (N, 4) xyxy boxes."""
    return boxes[:, [[0, 1], [0, 3], [2, 3], [2, 1]]]


def join(
    places: Sequence[Georeference], found: Sequence[Boxes], same_object: float
) -> list[Joined]:
    """Keep one box of each object. Boxes of two classes are one above the IoU `same_object`."""
    joined = [Joined(one.boxes.astype(float), np.ones(len(one), bool), {}) for one in found]
    if len(places) < 2:
        return joined
    ground = _Ground(places)
    if not (images := [image for image in ground.overlapping() if len(found[image])]):
        return joined
    owner = np.concatenate([np.full(len(found[image]), image) for image in images])
    rows = np.concatenate([np.arange(len(found[image])) for image in images])
    scores = np.concatenate([found[image].scores for image in images])
    labels = np.concatenate([found[image].labels for image in images])
    each = (ground.place(image, joined[image].boxes) for image in images)
    rings, reaching, cut = map(np.concatenate, zip(*each))
    shapes = shapely.polygons(reaching)
    areas = shapely.area(shapes)

    pairs, sureness = [], []
    for i, j in _rivals(shapes, owner):
        common = shapely.area(shapely.intersection(shapes[i], shapes[j]))
        either = ground.seen(shapes[i], owner[j]) + ground.seen(shapes[j], owner[i]) - common
        iou, same = common / either.clip(1e-30), labels[i] == labels[j]
        # An area with no data cuts objects too, and a box is looser if its image is turned.
        inside = same & (common > SAME_OBJECT * np.minimum(areas[i], areas[j]))
        linked = inside | (iou > np.where(same, SAME_PART, same_object + 1e-6))
        pairs.append(np.c_[i, j][linked])
        sureness.append((iou * scores[i] * scores[j] + same)[linked])
    links = np.concatenate(pairs)[np.argsort(-np.concatenate(sureness), kind='stable')]

    for group in map(np.array, groups(links.tolist(), owner, np.empty(0, int))):
        whole = group[~cut[group]]
        choice = whole[areas[whole] >= SAME_PART * areas[whole].max()] if len(whole) else group
        leader = choice[scores[choice].argmax()]
        rest, (boxes, _, others) = group[group != leader], joined[owner[leader]]
        for member in rest:
            joined[owner[member]].kept[rows[member]] = False
        if len(rest):
            others[rows[leader]] = sorted(owner[rest].tolist())
            if not len(whole):
                boxes[rows[leader]] = _around(rings[group], rings[leader], boxes[rows[leader]])
    return joined


class _Ground:
    """The images' outlines, in longitudes that break where there is no image."""

    def __init__(self, places: Sequence[Georeference]) -> None:
        self._places = places
        outlines = [place.to_lonlat(_outline(place)) for place in places]
        outlines = [one[np.isfinite(one).all(axis=1)] for one in outlines]
        longitudes = np.sort(np.concatenate(outlines)[:, 0] % 360)
        gaps = np.diff(longitudes, append=longitudes[0] + 360)
        self._break = longitudes[gaps.argmax()] + gaps.max() / 2
        self._outlines = shapely.make_valid([shapely.Polygon(self._unbroken(o)) for o in outlines])
        shapely.prepare(self._outlines)

    def overlapping(self) -> list[int]:
        """The images that meet another."""
        tree = shapely.STRtree(self._outlines)
        return [image for image, one in enumerate(self._outlines) if len(tree.query(one)) > 1]

    def place(self, image: int, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The boxes' corners, those with each cut side moved past the edge, and which are cut."""
        place, outward = self._places[image], np.array([-1, -1, 1, 1])
        edges = np.array([0, 0, place.width, place.height])
        margin = _REACH + _EDGE * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        cut = (edges - boxes) * outward < margin
        reaching = np.where(cut, edges + outward * _REACH, boxes)
        both = self._unbroken(place.to_lonlat(np.stack([corners(boxes), corners(reaching)])))
        return both[0], both[1], cut.any(axis=1)

    def seen(self, shapes: np.ndarray, images: np.ndarray) -> np.ndarray:
        """The area of each shape that lies on the image beside it."""
        outlines, parts = self._outlines[images], shapes.copy()
        partly = ~shapely.contains(outlines, shapes)
        parts[partly] = shapely.intersection(shapes[partly], outlines[partly])
        return shapely.area(parts)

    def _unbroken(self, points: np.ndarray) -> np.ndarray:
        return np.stack([(points[..., 0] - self._break) % 360, points[..., 1]], axis=-1)


def _outline(place: Georeference) -> np.ndarray:
    """In pixels, with points along each side, since a side is curved in longitude and latitude."""
    box = shapely.box(-_REACH, -_REACH, place.width + _REACH, place.height + _REACH)
    return shapely.get_coordinates(box.segmentize(max(place.width, place.height) / 16))


def _rivals(shapes: np.ndarray, owner: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of rows, some at a time: a box, and those of earlier images that overlap it most."""
    usable = shapes.copy()
    usable[~shapely.is_valid(shapes)] = None  # It has no area, or lies on a pole.
    tree, bounds = shapely.STRtree(usable), shapely.bounds(shapes)
    for start in range(0, len(shapes), _AT_ONCE):
        i, j = tree.query(usable[start : start + _AT_ONCE]) + [[start], [0]]
        i, j = i[owner[j] < owner[i]], j[owner[j] < owner[i]]
        order = np.lexsort((np.abs(bounds[i] - bounds[j]).sum(axis=1), i))
        i, j = i[order], j[order]
        nearest = np.arange(len(i)) - np.searchsorted(i, i) < _RIVALS
        yield i[nearest], j[nearest]


def _around(rings: np.ndarray, own: np.ndarray, box: np.ndarray) -> np.ndarray:
    """`box`, whose corners on the ground are `own`, grown to hold all of `rings`."""
    axes = np.c_[own[3] - own[0], own[1] - own[0]]
    shares = (rings.reshape(-1, 2) - own[0]) @ np.linalg.pinv(axes).T
    points = box[:2] + shares * (box[2:] - box[:2])
    return np.r_[points.min(axis=0), points.max(axis=0)]
