"""Matching through MMDetection's `assign` and `sample`, which work with any assigner or sampler."""

import inspect
from collections.abc import Sequence

import torch
from mmdet.models.task_modules import AssignResult
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.anchor_targets import BoxTable, Matching
from retina_plugin.models.targets.ground_truth import GroundTruth
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.matching import AnchorState


def match_each_image(
    head: Head,
    grid: Grid,
    truth: GroundTruth,
    instances: Sequence[InstanceData],
    ignored: Sequence[InstanceData | None],
    predictions: Predictions | None,
) -> Matching:
    """Match the images one at a time.

    An assigner may give an anchor any label, so the table has a row for each object anchor, and
    not for each box.
    """
    state = torch.full_like(truth.off_image, AnchorState.IGNORE, dtype=torch.int8)
    row = torch.zeros_like(state, dtype=torch.long)
    quality = None if predictions is None else torch.zeros_like(state, dtype=torch.float32)
    boxes = []
    labels = []
    scores = []
    next_row = 1
    for image, is_inside in enumerate(~truth.off_image):
        inside = is_inside.nonzero()[:, 0]  # The indices of the anchors that are on the image.
        priors = InstanceData(priors=grid.anchors.boxes[inside])
        if predictions is not None:
            priors.scores = predictions.scores[image, inside]
            priors.bboxes = predictions.boxes[image, inside]
        counts = [int(level.sum()) for level in is_inside.split(grid.counts)]
        assigned = _assign(head, priors, counts, instances[image], ignored[image])
        sampled = head.sampler.sample(assigned, priors, instances[image])

        objects = inside[sampled.pos_inds]
        state[image, inside[sampled.neg_inds]] = AnchorState.BACKGROUND
        state[image, objects] = AnchorState.OBJECT
        row[image, objects] = torch.arange(next_row, next_row + len(objects), device=row.device)
        next_row += len(objects)
        if quality is not None:
            quality[image, objects] = _quality_of(assigned)[sampled.pos_inds]
        object_boxes = get_box_tensor(sampled.pos_gt_bboxes)
        boxes.append(object_boxes.reshape(-1, 4).float())
        labels.append(sampled.pos_gt_labels.long())
        if truth.scores is not None:
            scores.append(truth.scores[image, sampled.pos_assigned_gt_inds])

    table = BoxTable(torch.cat(boxes), torch.cat(labels), torch.cat(scores) if scores else None)
    return Matching(state, row, table, quality)


def with_level_counts(instances: InstanceData, counts: list[int]) -> InstanceData:
    """A copy of `instances` with each level's number of anchors in its metainfo.

    MMDetection's heads don't pass those numbers to an assigner, but they do pass the instances.
    """
    return instances.new(metainfo={'num_level_priors': counts})


def _assign(
    head: Head,
    priors: InstanceData,
    counts: list[int],
    instances: InstanceData,
    regions: InstanceData | None,
) -> AssignResult:
    """Run the assigner on one image. `counts` is the number of `priors` on each level."""
    if 'num_level_priors' in inspect.signature(head.assigner.assign).parameters:
        return head.assigner.assign(
            priors, gt_instances=instances, gt_instances_ignore=regions, num_level_priors=counts
        )
    return head.assigner.assign(priors, with_level_counts(instances, counts), regions)


def _quality_of(assigned: AssignResult) -> Tensor:
    quality = assigned.get_extra_property('quality')  # An override may have left it out.
    return assigned.max_overlaps if quality is None else quality
