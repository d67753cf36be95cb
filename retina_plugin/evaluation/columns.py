"""A whole data set's labelled boxes and detections as columns, so that work follows the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from retina_plugin.evaluation.instances import as_instances
from retina_plugin.evaluation.records import ImageResult, Truth, result_of
from retina_plugin.runtime.boxes import Boxes

_EMPTY = result_of(dict(pred_instances=as_instances(Boxes.none())), needs_truth=False)


@dataclass(frozen=True)
class Labelled(Truth):
    """Every image's `Truth`, end to end. `images` holds each box's place in the results."""

    images: np.ndarray


@dataclass(frozen=True, eq=False)
class Ranked(Boxes):
    """Every detection, by class and then best first.

    As in pycocotools, equal scores go by their images' ids, and within an image keep their order.
    """

    images: np.ndarray


def as_columns(
    results: Sequence[ImageResult], max_detections: int | None = None
) -> tuple[Labelled, Ranked]:
    """What is scored in `results`: nothing of a class that an image's data set doesn't label,
    and at most `max_detections` of a class in an image.
    """
    results = results or [_EMPTY]
    truths = _joined([result.truth for result in results], [field.name for field in fields(Truth)])
    found = _joined(results, ['boxes', 'scores', 'labels'])
    ids = [(isinstance(result.image_id, str), result.image_id) for result in results]
    by_id = np.argsort(sorted(range(len(ids)), key=ids.__getitem__))
    order = np.lexsort((by_id[found['images']], -found['scores'], found['labels']))
    order = order[_scored(results, found)[order]]
    if max_detections is not None:
        order = order[
            ranks_in_image(found['labels'][order], found['images'][order]) < max_detections
        ]
    kept = _scored(results, truths)
    return (
        Labelled(**{name: column[kept] for name, column in truths.items()}),
        Ranked(**{name: column[order] for name, column in found.items()}),
    )


def ranks_in_image(labels: np.ndarray, images: np.ndarray) -> np.ndarray:
    """For each detection, how many of its class and image come before it."""
    groups = labels * (images.max(initial=0) + 1) + images
    by_group = np.argsort(groups, kind='stable')
    ranks = np.empty(len(groups), np.int64)
    ranks[by_group] = places_in_runs(groups[by_group])
    return ranks


def places_in_runs(values: np.ndarray) -> np.ndarray:
    """For sorted `values`, how many equal ones come before each."""
    return np.arange(len(values)) - np.searchsorted(values, values)


def _joined(records: Sequence[Any], names: list[str]) -> dict[str, np.ndarray]:
    columns = {
        name: np.concatenate([getattr(record, name) for record in records]) for name in names
    }
    images = np.repeat(np.arange(len(records)), [len(record.labels) for record in records])
    return columns | {'images': images}


def _scored(results: Sequence[ImageResult], columns: dict[str, np.ndarray]) -> np.ndarray:
    """Whether each row's class is labelled in its image."""
    kinds: dict[tuple[int, ...], int] = {}  # As few as there are data sets.
    kind_of = np.array([kinds.setdefault(result.unlabelled, len(kinds)) for result in results])
    scored = np.ones(len(columns['labels']), dtype=bool)
    for unlabelled, kind in kinds.items():
        if unlabelled:
            scored &= (kind_of[columns['images']] != kind) | ~np.isin(columns['labels'], unlabelled)
    return scored
