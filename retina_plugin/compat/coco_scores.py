"""Lets the scores of a COCO file's boxes through MMDetection's `CocoDataset`, which drops them.

A file with no score, and a data set in test mode, are read as in stock.
"""

import functools
from collections.abc import Callable
from typing import Any

from mmdet.datasets import CocoDataset

from retina_plugin.compat import label_scores
from retina_plugin.errors import UserError


class CarryScores:
    """The first step of such a data set's pipeline, which puts each score in its label."""

    def __init__(self) -> None:
        self.lowest_score = 1.0

    def __call__(self, results: dict) -> dict:
        label_scores.install()  # A spawned worker starts without it.
        results[label_scores.SCORED] = True
        for instance in results['instances']:
            score = instance.get('score', 1.0)
            instance['bbox_label'] = label_scores.label_with_score(instance['bbox_label'], score)
        return results


def lowest_score(dataset: Any) -> float:
    """Of the boxes that a `CocoDataset` trains on. It is 1 if they have none."""
    step = _carrying_step(dataset)
    return 1.0 if step is None else step.lowest_score


@functools.cache
def install() -> None:
    """Have each `CocoDataset` that is built from now on keep its scores."""
    stock = CocoDataset.parse_data_info

    @functools.wraps(stock)
    def parse_data_info(self: CocoDataset, raw_data_info: dict) -> dict:
        return _parse_with_scores(functools.partial(stock, self), self, raw_data_info)

    CocoDataset.parse_data_info = parse_data_info


def _parse_with_scores(parse: Callable[[dict], dict], dataset: Any, raw_image: dict) -> dict:
    info = parse(raw_image)
    annotations = raw_image['raw_ann_info']
    if dataset.test_mode or all(box.get('score') in (None, 1) for box in annotations):
        return info

    step = _carrying_step(dataset)
    if step is None:
        step = CarryScores()
        dataset.pipeline.transforms.insert(0, step)
    info['instances'] = []
    for annotation in annotations:  # One at a time, as stock leaves some out.
        score = _score_of(annotation, dataset)
        for instance in parse({**raw_image, 'raw_ann_info': [annotation]})['instances']:
            info['instances'].append({**instance, 'score': score})
            if not instance['ignore_flag']:
                step.lowest_score = min(step.lowest_score, score)
    return info


def _score_of(annotation: dict, dataset: Any) -> float:
    score = annotation.get('score')
    if score is None:
        return 1.0
    if not isinstance(score, int | float) or not 0 <= score <= 1:
        raise UserError(
            f'{dataset.ann_file}: annotation {annotation.get("id")} has the score {score!r}. A '
            "box's score is its training target, so it must be from 0 to 1."
        )
    return score


def _carrying_step(dataset: Any) -> CarryScores | None:
    steps = getattr(getattr(dataset, 'pipeline', None), 'transforms', ())
    return next((step for step in steps if isinstance(step, CarryScores)), None)
