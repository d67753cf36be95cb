"""What a model draws on images that show none of its classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.evaluation.records import ImageResult
from retina_plugin.evaluation.scoring import score
from retina_plugin.runtime.images.input import Input
from retina_plugin.runtime.path import DEFAULT_THRESHOLD, Rules

PER_IMAGE = 'false_alarms_per_image'


@dataclass(frozen=True, eq=False)
class FalseAlarms:
    """The boxes that `predict` gives on empty images.

    Attributes:
        classes: Every class's name, by label.
        results: One for each image, of which there is at least one.
        reading: How the images were read.
    """

    classes: Sequence[str]
    results: Sequence[ImageResult]
    reading: Input = Input()

    @classmethod
    def among(
        cls,
        classes: Sequence[str],
        found: Sequence[ImageResult],
        thresholds: Mapping[str, float],
        same_object: float,
    ) -> 'FalseAlarms':
        """From all that the network gave, at whatever score."""
        by_label = np.array([thresholds.get(name, DEFAULT_THRESHOLD) for name in classes])
        rules = Rules(thresholds=by_label, same_object=same_object)
        return cls(classes, [result.select(rules.keeps(result)) for result in found])

    @property
    def by_class(self) -> dict[str, int]:
        """How many there are of each class, in all the images."""
        labels = np.concatenate([result.labels for result in self.results])
        return dict(zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist()))

    @property
    def count(self) -> int:
        return sum(map(len, self.results))

    @property
    def images_with_any(self) -> int:
        return sum(len(result) > 0 for result in self.results)

    @property
    def per_image(self) -> float:
        return self.count / len(self.results)

    def as_evaluation(self) -> Evaluation:
        """One in which each of them is a mistake."""
        scores = score(self.results, len(self.classes))
        every = dict.fromkeys(self.classes, 0.0)
        return Evaluation(
            self.classes, self.results, scores, every, reading=self.reading, same_object=1.0
        )

    def metrics(self) -> dict[str, float]:
        """`per_image`, and each class's part of it."""
        by_class = {
            f'{PER_IMAGE}/{name}': n / len(self.results) for name, n in self.by_class.items()
        }
        return {PER_IMAGE: self.per_image, **by_class}

    def __repr__(self) -> str:
        return f'FalseAlarms({len(self.results):,} images, {self.per_image:.3f} an image)'
