"""Choosing each class's score threshold, for the boxes that `predict` gives.

`predict` gives an object one box, so a class's curve depends on the other classes' thresholds. The
choice is therefore made again, with the last one in force, until it settles.
"""

from collections.abc import Sequence

import numpy as np

from retina_plugin.evaluation.curves import Curve, OperatingPoint
from retina_plugin.evaluation.records import ImageResult
from retina_plugin.evaluation.scoring import curves_of
from retina_plugin.runtime.merging import best_class_only
from retina_plugin.runtime.path import DEFAULT_THRESHOLD

_ROUNDS = 4


def best_points(
    results: Sequence[ImageResult],
    num_classes: int,
    same_object: float,
    cap: int | None,
    empty: Sequence[ImageResult] = (),
    repeats: int = 1,
) -> dict[int, OperatingPoint]:
    """By label, the threshold with the best F1 and what it gives, for classes that are found.

    Each of the `empty` images counts `repeats` times.
    """
    results = [result.best_first() for result in results]
    empty = [result.best_first() for result in empty]
    chosen = _best(curves_of(results + empty * repeats, num_classes, cap))
    tried = []
    for _ in range(_ROUNDS):
        by_label = np.array([chosen.get(label, DEFAULT_THRESHOLD) for label in range(num_classes)])
        unhidden = [_unhidden(result, by_label, same_object) for result in results]
        unhidden += [_unhidden(result, by_label, same_object) for result in empty] * repeats
        curves = curves_of(unhidden, num_classes, cap)
        tried.append({label: curves[label].at(value) for label, value in chosen.items()})
        previous = chosen
        chosen = previous | _best(curves)
        if chosen == previous:
            break
    return max(reversed(tried), key=lambda points: sum(point.f1 for point in points.values()))


def _best(curves: dict[int, Curve]) -> dict[int, float]:
    points = {label: curve.best() for label, curve in curves.items()}
    return {label: point.threshold for label, point in points.items() if point}


def _unhidden(found: ImageResult, thresholds: np.ndarray, same_object: float) -> ImageResult:
    """The boxes that `predict` gives, and those that only their own threshold keeps back."""
    return found.select(best_class_only(found, same_object, found.reach(thresholds)))
