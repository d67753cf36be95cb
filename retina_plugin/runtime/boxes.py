"""The one record for boxes that a model found."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

Thresholds = np.ndarray | float  # (C,) by label, or one score for every class.
_Self = TypeVar('_Self', bound='Boxes')


@dataclass(frozen=True, eq=False)
class Boxes:
    """(N, 4) xyxy boxes in pixels, with (N,) scores and labels.

    Attributes:
        capped: A limit on their number may have cut off confident ones.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    capped: bool = field(default=False, kw_only=True)

    @staticmethod
    def none() -> 'Boxes':
        return Boxes(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int64))

    def __len__(self) -> int:
        return len(self.scores)

    def select(self: _Self, rows: np.ndarray | slice) -> _Self:
        """The boxes that a mask, indices or a slice picks."""
        return replace(
            self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows]
        )

    def best_first(self: _Self) -> _Self:
        return self.select(np.argsort(-self.scores, kind='stable'))

    def reach(self, thresholds: Thresholds) -> np.ndarray:
        """(N,) bool: whether each box scores its class's threshold, or more."""
        by_class = isinstance(thresholds, np.ndarray)
        return self.scores >= (np.take(thresholds, self.labels) if by_class else thresholds)

    def longer_than(self: _Self, side: float) -> _Self:
        """Those whose width and height are both over `side`."""
        return self.select(np.all(self.boxes[:, 2:] - self.boxes[:, :2] > side, axis=1))

    def cut_to(self: _Self, size: tuple[int, ...]) -> _Self:
        """Without what lies in the padding, right of and below this width and height."""
        cut = replace(self, boxes=np.minimum(self.boxes, np.float32(size * 2)))  # type: ignore[arg-type]
        return cut.select(np.all(self.boxes[:, :2] < size, axis=1))

    def moved(self: _Self, x: int, y: int) -> _Self:
        return replace(self, boxes=self.boxes + np.array([x, y, x, y], np.float32))


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """(N, 4) corners to COCO's corner and size."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
