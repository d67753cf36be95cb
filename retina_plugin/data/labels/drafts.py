"""What a reader fills, and the upright box that stands for each shape."""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from retina_plugin import limits
from retina_plugin.data.labels.layout import Source
from retina_plugin.data.labels.records import Boxes, Images, Kind, Split
from retina_plugin.errors import UserError

Box = tuple[float, float, float, float]  # x1, y1, x2, y2


class Draft:
    """One split, filled row by row with exactly what the files say.

    Args:
        source, split: Where its findings are filed.
        place_name: What a box's `place` counts.
        classes: Their names, if the files give them an order.
    """

    def __init__(
        self, source: Source, split: str, place_name: str, classes: Iterable[str] | None = None
    ) -> None:
        self.source, self.split, self.place_name = source, split, place_name
        self.relative = False  # Coordinates are shares of the image's width and height.
        self.declares_classes = classes is not None
        self.classes = {name: label for label, name in enumerate(dict.fromkeys(classes or ()))}
        self.category_ids: dict[str, Any] = {}
        self.dropped = 0
        self._images: list[tuple[str, str, int | str, int, int]] = []
        self._box_counts: list[int] = []
        self._numbers = array('d')
        self._places: list[object] = []

    def note(self, kind: str, example: str) -> None:
        self.source.findings.add(kind, self.split, example)

    def drop(self, kind: str, where: str) -> None:
        """Count and name an object that is given no box."""
        self.note(kind, where)
        self.dropped += 1

    def files(self) -> set[str]:
        """The images, and the annotation files that describe them."""
        return {path for image in self._images for path in image[:2]}

    def image_paths(self) -> list[str]:
        """The path of each row."""
        return [image[0] for image in self._images]

    def label(self, name: str) -> int:
        return self.classes.setdefault(name, len(self.classes))

    def add_image(
        self,
        path: str,
        source: str,
        width: float = 0,
        height: float = 0,
        id: int | str | None = None,
    ) -> int:
        """Add an image and give its row. A size that can't be an image's counts as not given."""
        row = len(self._images)
        if not (1 <= width < 2**31 and 1 <= height < 2**31):
            width = height = 0
        self._images.append((path, source, row if id is None else id, round(width), round(height)))
        self._box_counts.append(0)
        return row

    def add_box(
        self,
        image: int,
        label: int,
        xyxy: Sequence[float],
        place: object,
        score: float = 1,
        kind: int = Kind.OBJECT,
        area: float = 0,
        degrees: float = 0,
    ) -> None:
        """Add a box, turned by `degrees`, to row `image`. Raises UserError past the box limit."""
        self._box_counts[image] += 1
        if self._box_counts[image] > limits.MAX_BOXES_PER_IMAGE:
            path, source, *_ = self._images[image]
            raise UserError(
                f'{source}: {path} has more boxes than the limit of '
                f'{limits.MAX_BOXES_PER_IMAGE:,} an image. Cut it into tiles.'
            )
        if degrees:
            self.note('rotated_box', f'{self._images[image][1]}, {self.place_name} {place}')
            xyxy = around_turned(xyxy, degrees)
        self._numbers.extend((image, label, score, kind, area, *xyxy))
        self._places.append(place)

    def label_counts(self) -> np.ndarray:
        """How many boxes each of `classes` has."""
        return np.bincount(self._table()[:, 1].astype(int), minlength=len(self.classes))

    def to_split(self, labels: np.ndarray) -> Split:
        """Freeze the rows, turning this draft's label i into `labels[i]`."""
        listed = np.array(self._images, dtype=object).reshape(-1, 5)
        text_ids = any(type(id) is str for id in listed[:, 2])
        images = Images(
            path=listed[:, 0].copy(),
            source=listed[:, 1].copy(),
            id=listed[:, 2].astype(object if text_ids else np.int64),
            size=listed[:, 3:].astype(np.int64),
            opened=np.zeros(len(listed), bool),
        )
        table = self._table()
        order = np.argsort(table[:, 0], kind='stable')
        boxes = Boxes(
            image=table[order, 0].astype(np.int64),
            xyxy=table[order, 5:],
            label=labels[table[order, 1].astype(int)],
            score=table[order, 2].astype(np.float32),
            kind=table[order, 3].astype(np.uint8),
            area=table[order, 4],
            place=np.fromiter(self._places, object, len(order))[order],
        )
        return Split(images, boxes, self.place_name, self.dropped)

    def _table(self) -> np.ndarray:
        return np.frombuffer(self._numbers).reshape(-1, 9)


def around_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_points(numbers: Sequence[float]) -> Box:
    """Around x, y, x, y, ... It is not a number if any of them is not."""
    if any(map(math.isnan, numbers)):
        return (math.nan,) * 4
    xs, ys = numbers[::2], numbers[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_turned(xyxy: Sequence[float], degrees: float) -> Box:
    """Around a box that is turned about its centre. An inverted box stays inverted."""
    x1, y1, x2, y2 = xyxy
    if not (x2 > x1 and y2 > y1):
        return x1, y1, x2, y2
    angle = math.radians(degrees % 180)
    cos, sin = round(abs(math.cos(angle)), 15), round(abs(math.sin(angle)), 15)
    x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    return around_centre(x, y, width * cos + height * sin, width * sin + height * cos)
