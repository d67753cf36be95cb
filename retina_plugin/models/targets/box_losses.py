"""The box loss of each pyramid level. Only object anchors have one.

The usual losses take all levels at once. Any other is called for each, with what stock gives it.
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

_USUAL_LOSSES = (L1Loss, SmoothL1Loss, GIoULoss)
for _loss_type in _USUAL_LOSSES:
    record_methods(_loss_type)


class BoxLosses(NamedTuple):
    """The IoUs come with the losses, as both need the predicted boxes."""

    by_level: list[Tensor]
    ious: Tensor | None  # (B, N): what the head's `soft_target` asks for.


@dataclass(frozen=True)
class BoxRows:
    """P anchors, with the boxes that they predict and those that they should."""

    head: Head
    deltas: Tensor  # (P, 4) as predicted.
    anchors: Tensor  # (P, 4) xyxy.
    boxes: Tensor  # (P, 4) xyxy, that they should become.

    @cached_property
    def predicted(self) -> Tensor:
        """(P, 4) xyxy."""
        return decode_boxes(self.head.bbox_coder, self.anchors, self.deltas)

    @cached_property
    def areas(self) -> PairAreas:
        """Of the predicted and the true boxes."""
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
        return (areas.intersection.detach() / areas.union.detach().clamp(min=1e-6)).float()

    def losses(self) -> Tensor:
        """The (P,) values of one of the usual box losses."""
        loss = self.head.loss_bbox
        if type(loss) is GIoULoss:
            is_decoded = self.head.reg_decoded_bbox
            areas = self.areas if is_decoded else pair_areas(*self.output_and_target())
            return loss.loss_weight * (1 - areas.giou(loss.eps))
        if len(self.deltas) == 0:  # For no rows, the others give a scalar.
            return self.deltas.sum(dim=1)
        return loss(*self.output_and_target(), reduction_override='none').sum(dim=1)


def box_loss_obstacles(head: Head) -> Iterator[str]:
    """Whatever needs `loss_bbox` to be called on each level's rows, in words."""
    if type(head.loss_bbox) not in _USUAL_LOSSES or head.loss_bbox.reduction != 'mean':
        yield f'loss_bbox is {type(head.loss_bbox).__name__}'
    yield from hooks_and_overrides(head.loss_bbox)


def box_losses(
    head: Head, deltas: Sequence[Tensor], targets: Targets, normaliser: Tensor
) -> BoxLosses:
    """From each level's map or, for the usual losses, from one map that holds them all."""
    joined = join_levels(deltas)
    if falls_back(head, 'The one-pass box loss', box_loss_obstacles(head)):
        return _level_by_level(head, joined, targets, anchor_counts(deltas, 4), normaliser)
    if takes_gpu_path(joined.device):
        totals, ious = _masked_totals(head, joined, targets)
    else:
        totals, ious = _object_totals(head, joined, targets)
    return BoxLosses(list(totals / (normaliser + EPS)), ious)


def _object_totals(head: Head, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
    """Each level's summed loss and the IoUs, from the object anchors alone."""
    is_object = targets.is_object
    image, anchor = is_object.nonzero(as_tuple=True)
    boxes = targets.table.boxes[targets.row[image, anchor]]
    rows = BoxRows(head, widen(marked_rows(deltas, is_object)), targets.anchors[anchor], boxes)

    ious = targets.quality
    if ious is None and head.soft_target:
        object_ious = rows.soft_target_ious()
        ious = object_ious.new_zeros(is_object.shape).masked_scatter_(is_object, object_ious)
    losses = rows.losses()
    if targets.quality is not None:
        losses = losses * targets.quality[image, anchor]
    levels = Levels(targets.levels.of_anchor[anchor], targets.levels.number)
    return levels.totals(losses), ious


def _masked_totals(head: Head, deltas: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
    """The same from every anchor, as counting the object anchors would make a GPU wait."""
    rows = _every_anchor(head, deltas, targets)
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
    rows = _every_anchor(head, deltas, targets)
    ious = _ious_of_every_anchor(rows, targets)
    output, target = rows.output_and_target()
    shape = (*targets.is_object.shape, 4)
    weight = targets.is_object[..., None].expand(shape).float()
    target = target.view(shape) * weight
    if targets.quality is not None:
        weight = weight * targets.quality[..., None]

    def by_level(values: Tensor) -> list[Tensor]:
        return [level.flatten(0, 1) for level in values.split(counts, dim=1)]

    levels = zip(by_level(output.view(shape)), by_level(target), by_level(weight))
    return BoxLosses([head.loss_bbox(*level, avg_factor=normaliser) for level in levels], ious)


def _every_anchor(head: Head, deltas: Tensor, targets: Targets) -> BoxRows:
    anchors = targets.anchors.expand(len(deltas), -1, -1).flatten(0, 1)
    boxes = targets.table.boxes[targets.row.flatten()]
    return BoxRows(head, widen(as_rows(deltas, 4)), anchors, boxes)


def _ious_of_every_anchor(rows: BoxRows, targets: Targets) -> Tensor | None:
    if targets.quality is None and rows.head.soft_target:
        return rows.soft_target_ious().view_as(targets.is_object)
    return targets.quality
