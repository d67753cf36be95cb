"""What scoring a data set gave, by class name."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from retina_plugin.evaluation.curves import OperatingPoint
from retina_plugin.evaluation.records import ImageResult
from retina_plugin.evaluation.scoring import ClassScore, Scores


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The scores of a data set, with the labels and detections behind them.

    Attributes:
        classes: Every class's name, by label.
        stored_thresholds: The model's own score thresholds, for the classes that have one.
    """

    classes: Sequence[str] = field(repr=False)
    results: Sequence[ImageResult] = field(repr=False)
    scores: Scores = field(repr=False)
    stored_thresholds: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def summary(self) -> dict[str, float]:
        """mAP, mAP_50, mAP_75, mAP_s, mAP_m and mAP_l. Each is -1 if there was nothing to find."""
        return self.scores.summary

    @property
    def by_class(self) -> dict[str, ClassScore]:
        """The classes that have labelled boxes."""
        return {self.classes[label]: each for label, each in self.scores.classes.items()}

    @property
    def best(self) -> dict[str, OperatingPoint]:
        """The point with the highest F1, for each class that was ever found."""
        return {name: best for name, each in self.by_class.items() if (best := each.curve.best())}

    @property
    def thresholds(self) -> dict[str, float]:
        """The score thresholds of `best`."""
        return {name: best.threshold for name, best in self.best.items()}

    def __repr__(self) -> str:
        return f'Evaluation({len(self.results):,} images, AP {self.summary["mAP"]:.3f})'
