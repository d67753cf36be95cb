"""The box loss of each pyramid level. Only object anchors have one.

L1, smooth L1 and GIoU loss are computed for all levels in one pass. Any other loss is called once
for each level, with the arguments that MMDetection gives it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from mmdet.models.losses import GIoULoss, L1Loss, SmoothL1Loss
from torch import Tensor

from retina_plugin.models.fast.fallback import falls_back, hooks_and_overrides, record_methods
from retina_plugin.models.targets.anchor_targets import Targets
from retina_plugin.models.targets.box_coding import decode_boxes, encode_boxes
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.box_deltas import PairAreas, pair_areas
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.layout import Levels, anchor_counts, as_rows, join_levels, marked_rows

EPS = torch.finfo(torch.float32).eps  # Stock's losses add this to what they divide by.

_ONE_PASS_LOSSES = (L1Loss, SmoothL1Loss, GIoULoss)
for _loss_type in _ONE_PASS_LOSSES:
    record_methods(_loss_type)


class BoxLosses(NamedTuple):
    """Each level's box loss, and the IoUs for soft targets. Both need the predicted boxes."""

    by_level: list[Tensor]
    ious: Tensor | None  # (B, N), or None if the head has no `soft_target`.


@dataclass(frozen=True)
class BoxRows:
    """P anchors, each with its predicted offsets and its true box."""

    head: Head
    deltas: Tensor  # (P, 4) as predicted.
    anchors: Tensor  # (P, 4) xyxy.
    boxes: Tensor  # (P, 4) xyxy, the true boxes.

    @cached_property
    def predicted(self) -> Tensor:
        """The (P, 4) xyxy predicted boxes."""
        return decode_boxes(self.head.bbox_coder, self.anchors, self.deltas)

    @cached_property
    def areas(self) -> PairAreas:
        """The intersection, union and hull of each predicted box with its true box."""
        return pair_areas(self.predicted, self.boxes)

    def output_and_target(self) -> tuple[Tensor, Tensor]:
        """What the box loss compares: decoded boxes with `reg_decoded_bbox`, and else deltas."""
        if self.head.reg_decoded_bbox:
            return self.predicted, self.boxes
        return self.deltas, encode_boxes(self.head.bbox_coder, self.anchors, self.boxes)

    def soft_target_ious(self) -> Tensor:
        """The (P,) IoUs that the head's `soft_target` asks for, with no gradient."""
        if self.head.soft_target == 'anchor_iou':
            areas = pair_areas(self.anchors, self.boxes)
        else:
            areas = self.areas
        intersection = areas.intersection.detach()
        union = areas.union.detach().clamp(min=1e-6)
        return (intersection / union).float()

    def losses(self) -> Tensor:
        """Each anchor's box loss, as (P,). The head's loss must be one of `_ONE_PASS_LOSSES`."""
        loss = self.head.loss_bbox
        if type(loss) is GIoULoss:
            if self.head.reg_decoded_bbox:
                areas = self.areas
            else:
                output, target = self.output_and_target()
                areas = pair_areas(output, target)
            return loss.loss_weight * (1 - areas.giou(loss.eps))
        if len(self.deltas) == 0:  # With no rows, the L1 losses would give a scalar, not (0, 4).
            return self.deltas.sum(dim=1)
        output, target = self.output_and_target()
        by_coordinate = loss(output, target, reduction_override='none')  # (P, 4)
        return by_coordinate.sum(dim=1)


def box_loss_obstacles(head: Head) -> Iterator[str]:
    """The reasons why `loss_bbox` must be called on each level's rows."""
    if type(head.loss_bbox) not in _ONE_PASS_LOSSES:
        yield f'loss_bbox is {type(head.loss_bbox).__name__}'
    elif head.loss_bbox.reduction != 'mean':
        yield f'loss_bbox has reduction={head.loss_bbox.reduction!r}'
    yield from hooks_and_overrides(head.loss_bbox)


def box_losses(
    head: Head, deltas: Sequence[Tensor], targets: Targets, normaliser: Tensor
) -> BoxLosses:
    """The box loss of each level.

    Args:
        deltas: A (B, A * 4, H, W) map for each level. The one-pass losses also take a list of one
            map that holds all levels.
    """
    joined = join_levels(deltas)
    if falls_back(head, 'The one-pass box loss', box_loss_obstacles(head)):
        return _level_by_level(head, joined, targets, anchor_counts(deltas, 4), normaliser)
    if takes_gpu_path(joined.device):
        totals, ious = _totals_from_all_anchors(head, joined, targets)
    else:
        totals, ious = _totals_from_objects(head, joined, targets)
    return BoxLosses(list(totals / (normaliser + EPS)), ious)


def ious_for_soft_targets(head: Head, deltas: Sequence[Tensor], targets: Targets) -> Tensor | None:
    """The (B, N) `ious` of `box_losses`, without the losses."""
    if not head.soft_target:
        return None
    rows = _rows_of_every_anchor(head, join_levels(deltas), targets)
    return _ious_of_every_anchor(rows, targets)


def _totals_from_objects(
    head: Head, deltas: Tensor, targets: Targets
) -> tuple[Tensor, Tensor | None]:
    """Each level's summed loss and the IoUs, from the object anchors alone."""
    is_object = targets.is_object
    image, anchor = is_object.nonzero(as_tuple=True)
    boxes = targets.table.boxes[targets.row[image, anchor]]
    object_deltas = widen(marked_rows(deltas, is_object))
    rows = BoxRows(head, object_deltas, targets.anchors[anchor], boxes)

    ious = targets.quality  # Task-aligned matching's quality replaces the IoU as the soft target.
    if ious is None and head.soft_target:
        object_ious = rows.soft_target_ious()
        ious = object_ious.new_zeros(is_object.shape)
        ious.masked_scatter_(is_object, object_ious)
    losses = rows.losses()
    if targets.quality is not None:
        losses = losses * targets.quality[image, anchor]
    levels = Levels(targets.levels.of_anchor[anchor], targets.levels.num_levels)
    return levels.totals(losses), ious


def _totals_from_all_anchors(
    head: Head, deltas: Tensor, targets: Targets
) -> tuple[Tensor, Tensor | None]:
    """Each level's summed loss and the IoUs, computed on every anchor and then masked.

    Picking out the object anchors would make the host wait for a GPU. As in stock, the mask is a
    multiplication, so an inf or NaN delta on a background anchor makes the loss NaN.
    """
    rows = _rows_of_every_anchor(head, deltas, targets)
    ious = _ious_of_every_anchor(rows, targets)
    losses = rows.losses().view_as(targets.is_object)
    if targets.quality is not None:
        losses = losses * targets.quality
    over_batch = (losses * targets.is_object).sum(dim=0)
    return targets.levels.totals(over_batch), ious


def _level_by_level(
    head: Head, deltas: Tensor, targets: Targets, counts: list[int], normaliser: Tensor
) -> BoxLosses:
    """Call `loss_bbox` as stock does: on every anchor, with a weight of 0 for all but objects."""
    rows = _rows_of_every_anchor(head, deltas, targets)
    ious = _ious_of_every_anchor(rows, targets)
    output, target = rows.output_and_target()
    batch_size, anchor_count = targets.is_object.shape
    shape = (batch_size, anchor_count, 4)
    weight = targets.is_object[..., None].expand(shape).float()  # (B, N, 4)
    target = target.view(shape) * weight  # Stock's targets are 0 for all but objects.
    if targets.quality is not None:
        weight = weight * targets.quality[..., None]

    def by_level(values: Tensor) -> list[Tensor]:
        """(B, N, 4) values as (B * the level's anchors, 4) rows for each level."""
        return [level.flatten(0, 1) for level in values.split(counts, dim=1)]

    outputs = by_level(output.view(shape))
    losses = []
    for level_output, level_target, level_weight in zip(
        outputs, by_level(target), by_level(weight)
    ):
        losses.append(
            head.loss_bbox(level_output, level_target, level_weight, avg_factor=normaliser)
        )
    return BoxLosses(losses, ious)


def _rows_of_every_anchor(head: Head, deltas: Tensor, targets: Targets) -> BoxRows:
    batch_size = len(deltas)
    anchors = targets.anchors.expand(batch_size, -1, -1).flatten(0, 1)  # (B * N, 4)
    boxes = targets.table.boxes[targets.row.flatten()]
    return BoxRows(head, widen(as_rows(deltas, 4)), anchors, boxes)


def _ious_of_every_anchor(rows: BoxRows, targets: Targets) -> Tensor | None:
    if targets.quality is None and rows.head.soft_target:
        return rows.soft_target_ious().view_as(targets.is_object)
    return targets.quality  # Task-aligned matching's quality replaces the IoU as the soft target.
