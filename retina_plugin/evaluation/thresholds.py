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
    chosen = _best(curves_of([*results, *list(empty) * repeats], num_classes, cap))
    tried = []
    for _ in range(_ROUNDS):
        thresholds = np.array([chosen.get(each, DEFAULT_THRESHOLD) for each in range(num_classes)])
        unhidden = [_unhidden(each, thresholds, same_object) for each in results]
        unhidden += [_unhidden(each, thresholds, same_object) for each in empty] * repeats
        curves = curves_of(unhidden, num_classes, cap)
        tried.append({label: curves[label].at(value) for label, value in chosen.items()})
        if chosen == (chosen := chosen | _best(curves)):
            break
    return max(reversed(tried), key=lambda points: sum(each.f1 for each in points.values()))


def _best(curves: dict[int, Curve]) -> dict[int, float]:
    return {label: best.threshold for label, curve in curves.items() if (best := curve.best())}


def _unhidden(found: ImageResult, thresholds: np.ndarray, same_object: float) -> ImageResult:
    """The boxes that `predict` gives, and those that only their own threshold keeps back."""
    found = found.select(np.argsort(-found.scores, kind='stable'))
    return found.select(best_class_only(found, same_object, found.reach(thresholds)))
