"""What a detector found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """Boxes in an image, best first.

    Attributes:
        boxes: (N, 4) float32 x1, y1, x2, y2 in pixels.
        scores: (N,) float32, from 0 to 1.
        labels: (N,) int64 places in `classes`.
        classes: Every class that the model knows.
        capped: A limit on the number of detections may have cut off confident ones.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: Sequence[str] = field(default=(), repr=False)
    capped: bool = False

    @property
    def names(self) -> list[str]:
        """Each box's class."""
        return [self.classes[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: np.ndarray | slice) -> 'Detections':
        """The boxes that a mask, indices or a slice picks."""
        return replace(
            self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows]
        )
