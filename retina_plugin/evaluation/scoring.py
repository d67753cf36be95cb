"""COCO's average precision and recall, equal to pycocotools', for all classes at once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from retina_plugin.evaluation.columns import (
    Labelled,
    Ranked,
    as_columns,
    places_in_runs,
    ranks_in_image,
)
from retina_plugin.evaluation.curves import Curve
from retina_plugin.evaluation.matching import Pairs, first_come, marked, overlapping
from retina_plugin.evaluation.records import ImageResult
from retina_plugin.runtime.cap import COCO_CAP
from retina_plugin.runtime.merging import areas as areas_of

COCO_IOUS = tuple(np.linspace(0.5, 0.95, 10).tolist())
MATCH_IOU = 0.5  # For curves, thresholds, counts and mistakes.
_UNDEFINED = -1.0  # pycocotools' AP where there was nothing to find.
_RECALLS = np.linspace(0, 1, 101)
_SIZES = {'s': (0, 32**2), 'm': (32**2, 96**2), 'l': (96**2, math.inf)}  # Ranges of areas.
_HIGHEST_IOU = 1 - 1e-10  # So that equal boxes match at 1, in spite of rounding.


@dataclass(frozen=True)
class ClassScore:
    """How well one class that has `objects` labelled boxes was found."""

    objects: int
    ap: float
    ap50: float
    curve: Curve


@dataclass(frozen=True)
class Scores:
    """COCO's figures under MMDetection's names, and the classes that have boxes, by label."""

    summary: dict[str, float]
    classes: dict[int, ClassScore]


@dataclass(frozen=True)
class Limits:
    """How many detections of a class count in an image. With `math.inf`, all do.

    Attributes:
        main: For mAP, AR and each class's AP.
        others: For the curves, and AP at one IoU or by size.
        recalls: Each gives an `AR@N`, and the last also gives it by size.
    """

    main: float = math.inf
    others: float = math.inf
    recalls: tuple[int, ...] = ()

    @classmethod
    def of_coco(cls, proposal_nums: Sequence[int]) -> 'Limits':
        """Those of `CocoMetric`, whose mAP counts 100 though its other APs count more."""
        most = max(proposal_nums)
        main = COCO_CAP if COCO_CAP in proposal_nums else most
        return cls(main, most, tuple(sorted(proposal_nums)))

    @property
    def recall_names(self) -> list[str]:
        """The keys that `recalls` adds to a summary."""
        by_size = [f'AR_{size}@{limit}' for limit in self.recalls[-1:] for size in _SIZES]
        return [*(f'AR@{limit}' for limit in self.recalls), *by_size]


class _Verdicts:
    """Which detections are correct or wrong at each IoU, for the objects of one range of areas.

    A detection's verdict depends only on better ones, so one matching serves every limit.
    """

    def __init__(
        self,
        labelled: Labelled,
        found: Ranked,
        pairs: Pairs,
        num_classes: int,
        ious: Iterable[float],
        areas: tuple[float, float] = (0, math.inf),
    ) -> None:
        smallest, largest = areas
        # A box of another size is ignored, and so is a detection of another size that finds none.
        ignored = labelled.ignored | (labelled.areas < smallest) | (labelled.areas > largest)
        found_areas = areas_of(found.boxes)
        in_range = (smallest <= found_areas) & (found_areas <= largest)
        self.found = found
        self.objects = np.bincount(labelled.labels[~ignored], minlength=num_classes)
        self.correct: dict[float, np.ndarray] = {}
        self.wrong: dict[float, np.ndarray] = {}
        ranked = pairs.ranked(ignored)
        for iou in ious:
            matches = first_come(ranked[ranked.iou >= min(iou, _HIGHEST_IOU)], labelled.crowd)
            self.correct[iou] = marked(matches.detections[~ignored[matches.boxes]], len(found))
            self.wrong[iou] = in_range & ~marked(matches.detections, len(found))

    def ap(self, ious: Iterable[float], counted: np.ndarray) -> np.ndarray:
        """Each class's AP, averaged over `ious`, of the detections in the mask `counted`."""
        by_iou = [
            average_precision(
                self.found.labels,
                self.correct[iou] & counted,
                self.wrong[iou] & counted,
                self.objects,
            )
            for iou in ious
        ]
        return np.mean(by_iou, axis=0)

    def recall(self, ious: Iterable[float], counted: np.ndarray) -> np.ndarray:
        """Each class's share of objects found, in the same way."""
        labels = (self.found.labels[self.correct[iou] & counted] for iou in ious)
        hits = [np.bincount(correct, minlength=len(self.objects)) for correct in labels]
        return np.mean(hits, axis=0) / np.maximum(self.objects, 1)

    def mean(self, by_class: np.ndarray) -> float:
        return mean_ap(by_class, self.objects)

    def curves(self, counted: np.ndarray | bool = True) -> dict[int, Curve]:
        """By label, the curve at `MATCH_IOU` of each class that has boxes to find."""
        correct = self.correct[MATCH_IOU]
        rows = np.flatnonzero((correct | self.wrong[MATCH_IOU]) & counted)
        class_starts = np.searchsorted(self.found.labels[rows], range(1, len(self.objects)))
        return {
            label: Curve.from_matches(self.found.scores[own], correct[own], self.objects[label])
            for label, own in enumerate(np.split(rows, class_starts))
            if self.objects[label]
        }


def score(
    results: Sequence[ImageResult],
    num_classes: int,
    ious: Sequence[float] = COCO_IOUS,
    limits: Limits = Limits(),
) -> Scores:
    """AP and AR, averaged over `ious`."""
    ious = sorted(set(ious))
    labelled, found = as_columns(results)
    pairs = overlapping(labelled, found, min(*ious, MATCH_IOU))
    ranks = ranks_in_image(found.labels, found.images)
    in_main = ranks < limits.main
    in_others = ranks < limits.others

    overall = _Verdicts(labelled, found, pairs, num_classes, {*ious, MATCH_IOU, 0.75})
    ap = overall.ap(ious, in_main)
    ap50 = overall.ap([MATCH_IOU], in_others)
    summary = {
        'mAP': overall.mean(ap),
        'mAP_50': overall.mean(ap50),
        'mAP_75': overall.mean(overall.ap([0.75], in_others)),
        'AR': overall.mean(overall.recall(ious, in_main)),
    }
    for limit in limits.recalls:
        summary[f'AR@{limit}'] = overall.mean(overall.recall(ious, ranks < limit))
    for size, areas in _SIZES.items():
        sized = _Verdicts(labelled, found, pairs, num_classes, ious, areas)
        summary[f'mAP_{size}'] = sized.mean(sized.ap(ious, in_others))
        for limit in limits.recalls[-1:]:
            summary[f'AR_{size}@{limit}'] = sized.mean(sized.recall(ious, ranks < limit))

    classes = {
        label: ClassScore(int(overall.objects[label]), float(ap[label]), float(ap50[label]), curve)
        for label, curve in overall.curves(in_others).items()
    }
    return Scores(summary, classes)


def curves_of(
    results: Sequence[ImageResult], num_classes: int, max_detections: int | None = None
) -> dict[int, Curve]:
    """By label, the curve at `MATCH_IOU` of each class that has boxes to find."""
    labelled, found = as_columns(results, max_detections)
    pairs = overlapping(labelled, found, MATCH_IOU)
    every_size = (-math.inf, math.inf)
    return _Verdicts(labelled, found, pairs, num_classes, [MATCH_IOU], every_size).curves()


def average_precision(
    labels: np.ndarray, correct: np.ndarray, wrong: np.ndarray, objects: np.ndarray
) -> np.ndarray:
    """Each class's mean, over 101 recalls, of the best precision at that recall or beyond.

    Args:
        labels, correct, wrong: (M,), by class and then best first. An excused detection is
            neither correct nor wrong.
        objects: (C,) how many boxes there were to find.
    """
    hits, misses = np.flatnonzero(correct), np.flatnonzero(wrong)
    label = labels[hits]
    right = places_in_runs(label) + 1
    earlier_classes = np.searchsorted(misses, np.searchsorted(labels, np.arange(len(objects))))
    precision = right / (right + np.searchsorted(misses, hits) - earlier_classes[label])
    # One running maximum from the end serves every class, once each is lowered under the last.
    best = np.maximum.accumulate((precision - label)[::-1])[::-1] + label
    reached = np.searchsorted(_RECALLS, right / objects[label], side='right')
    newly_reached = reached - np.where(right > 1, np.roll(reached, 1), 0)
    return np.bincount(label, best * newly_reached, len(objects)) / len(_RECALLS)


def mean_ap(ap: np.ndarray, objects: np.ndarray) -> float:
    """The mean over the classes that have something to find."""
    return float(ap[objects > 0].mean()) if objects.any() else _UNDEFINED
