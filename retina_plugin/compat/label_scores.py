"""Lets a box's score through MMDetection's transforms.

The fault: each stock crop, filter, mosaic and mixup has its own fixed list of the per-box arrays
that it keeps in step, and `PackDetInputs` has another, so any new array falls out of step.

All of them keep labels in step, so the score travels in the unused top half of the int64 label,
and `PackDetInputs` is taught to take it out. It is wrapped, not replaced in the pipeline, because
`MultiImageMixDataset` packs in a pipeline that the inner dataset never sees.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from mmdet.datasets.transforms import PackDetInputs

from retina_plugin.compat.unlabelled_classes import wrap_transform

SCORED = 'labels_carry_scores'  # The key that marks a sample from data with scores.

# The top half counts float32 steps down from 1, so a plain label means a score of 1.
_ONE = int(np.float32(1).view(np.int32))


def label_with_score(label: int, score: float) -> int:
    """One integer that holds a label and, exactly, a float32 score from 0 to 1."""
    steps_below_one = _ONE - int(np.float32(abs(score)).view(np.int32))
    return steps_below_one << 32 | label


def _pack(stock: Callable[[dict], dict], step: PackDetInputs, results: dict) -> dict:
    packed = stock(results)
    labels = results.get('gt_bboxes_labels')
    if not isinstance(labels, np.ndarray) or labels.dtype != np.int64:
        return packed
    if results.get(SCORED) or (labels >= 1 << 32).any():
        sample = packed['data_samples']
        for instances in (sample.gt_instances, sample.ignored_instances):
            if 'labels' in instances:
                instances.scores = (_ONE - (instances.labels >> 32)).int().view(torch.float32)
                instances.labels = instances.labels & 0xFFFFFFFF
    return packed


@functools.cache
def install() -> None:
    """Have `PackDetInputs` take the scores out."""
    wrap_transform(PackDetInputs, _pack)
