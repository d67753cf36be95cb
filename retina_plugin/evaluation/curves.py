"""Precision and recall as the score threshold falls, and the threshold with the best F1."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class OperatingPoint:
    """What keeping the scores at or above `threshold` gives."""

    threshold: float
    precision: float
    recall: float

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


@dataclass(frozen=True)
class Curve:
    """One class's precision and recall at each of its distinct scores, highest first."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def from_matches(cls, scores: np.ndarray, correct: np.ndarray, objects: int) -> 'Curve':
        """From each detection's score and whether it found one of `objects` (> 0) boxes."""
        order = np.argsort(-scores, kind='stable')
        scores = scores[order]
        found = np.cumsum(correct[order])
        # No threshold separates equal scores, so only the last of a run is a point.
        last = np.flatnonzero(np.diff(scores, append=-np.inf))
        return cls(scores[last], found[last] / (last + 1), found[last] / objects)

    def at(self, threshold: float) -> OperatingPoint:
        """What this threshold gives. If it keeps nothing, the precision is 0 too."""
        reached = int((self.scores >= threshold).sum())
        if not reached:
            return OperatingPoint(float(threshold), 0.0, 0.0)
        last = reached - 1
        return OperatingPoint(
            float(threshold), float(self.precision[last]), float(self.recall[last])
        )

    def best(self) -> OperatingPoint | None:
        """The point with the highest F1, or None if no detection is right."""
        if not self.recall.any():
            return None
        f1 = self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)
        index = int(f1.argmax())
        # Halfway to the next score keeps the same detections, with room for rounding either way.
        return self.at(np.r_[self.scores, 0][index : index + 2].mean())
