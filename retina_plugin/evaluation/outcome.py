"""What scoring a data set gave, by class name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from retina_plugin.evaluation.counting import Count, count_errors
from retina_plugin.evaluation.curves import OperatingPoint
from retina_plugin.evaluation.mistakes import Kind, Review
from retina_plugin.evaluation.records import ImageResult
from retina_plugin.evaluation.scoring import ClassScore, Scores, curves_of
from retina_plugin.evaluation.thresholds import best_points
from retina_plugin.messages import points
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.merging import SAME_OBJECT
from retina_plugin.runtime.path import DEFAULT_THRESHOLD, Rules


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of a data set, with the labels and detections behind them.

    Attributes:
        classes: Every class's name, by label.
        stored_thresholds: The model's own score thresholds, for the classes that have one.
        max_detections: How many detections of a class counted in an image, if not all.
        reading: How the images were read.
        same_object: The IoU above which `predict` takes boxes of two classes for one object.
        empty: What was found in images that show none of the classes. Only `best` counts them.
        empty_repeats: How many images each of those stands for.
    """

    classes: Sequence[str]
    results: Sequence[ImageResult]
    scores: Scores
    stored_thresholds: dict[str, float] = field(default_factory=dict)
    max_detections: int | None = None
    reading: Input = Input()
    same_object: float = SAME_OBJECT
    empty: Sequence[ImageResult] = ()
    empty_repeats: int = 1

    @property
    def summary(self) -> dict[str, float]:
        """mAP, AR and their kin, as fractions. Each is -1 if there was nothing to find."""
        return self.scores.summary

    @cached_property
    def by_class(self) -> dict[str, ClassScore]:
        """The classes that have labelled boxes."""
        return {self.classes[label]: own for label, own in self.scores.classes.items()}

    @cached_property
    def best(self) -> dict[str, OperatingPoint]:
        """For each class that was ever found, the threshold that suits these images best.

        Its F1 flatters the model, since the threshold was tuned on them. See `points`.
        """
        best = best_points(
            self.results,
            len(self.classes),
            same_object=self.same_object,
            cap=self.max_detections,
            empty=self.empty,
            repeats=self.empty_repeats,
        )
        return {self.classes[label]: point for label, point in best.items()}

    @property
    def thresholds(self) -> dict[str, float]:
        """The score thresholds of `best`."""
        return {name: best.threshold for name, best in self.best.items()}

    @cached_property
    def points(self) -> dict[str, OperatingPoint]:
        """The precision and recall of what `predict` gives, for the classes that have boxes."""
        curves = curves_of(self._predicted, len(self.classes), self.max_detections)
        return {self.classes[n]: curve.at(self._in_use[n]) for n, curve in curves.items()}

    @cached_property
    def counts(self) -> dict[str, Count]:
        """How well `predict` counts each class that was labelled or detected."""
        counts = count_errors(self.results, self.review)
        return {self.classes[label]: count for label, count in counts.items()}

    @cached_property
    def review(self) -> Review:
        """What became of every labelled box, and of every box that `predict` gives."""
        return Review(self._predicted, len(self.classes), self.max_detections)

    def costs(self) -> dict[Kind, float]:
        """What AP50 would gain if one kind of mistake were put right, at whatever score."""
        return Review(self.results, len(self.classes), self.max_detections).costs()

    @cached_property
    def _in_use(self) -> np.ndarray:
        return np.array([self.stored_thresholds.get(n, DEFAULT_THRESHOLD) for n in self.classes])

    @cached_property
    def _predicted(self) -> list[ImageResult]:
        rules = Rules(thresholds=self._in_use, same_object=self.same_object)
        uncapped = (result.without_cap() for result in self.results)
        return [result.select(rules.keeps(result)) for result in uncapped]

    def __repr__(self) -> str:
        return f'Evaluation({len(self.results):,} images, AP {points(self.summary["mAP"])})'
