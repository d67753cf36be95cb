"""How far the number of detections in an image is from the number of labelled boxes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retina_plugin.evaluation.mistakes import Review
from retina_plugin.evaluation.records import ImageResult


@dataclass(frozen=True)
class Count:
    """One class's totals, and the mean absolute error of its count in an image."""

    labelled: int
    counted: int
    error: float


def count_errors(results: Sequence[ImageResult], review: Review) -> dict[int, Count]:
    """By label, for the classes that are labelled or detected.

    Ignored boxes, and the detections that they excuse, are in neither total.
    """
    labelled, found, classes = review.labelled, review.found, review.num_classes
    boxes = ~labelled.ignored
    detections = review.correct | review.wrong
    labels = np.r_[found.labels[detections], labelled.labels[boxes]]
    images = np.r_[found.images[detections], labelled.images[boxes]]
    signs = np.repeat([1, -1], [detections.sum(), boxes.sum()])
    cells, cell_of = np.unique(images * classes + labels, return_inverse=True)
    errors = np.bincount(cells % classes, np.abs(np.bincount(cell_of, signs)), classes)
    counted, wanted = (np.bincount(labels[signs == sign], minlength=classes) for sign in (1, -1))
    scored_images = np.full(classes, len(results))
    for unlabelled, number in Counter(result.unlabelled for result in results).items():
        scored_images[list(unlabelled)] -= number
    return {
        label: Count(
            int(wanted[label]), int(counted[label]), float(errors[label] / scored_images[label])
        )
        for label in np.unique(labels).tolist()
    }
