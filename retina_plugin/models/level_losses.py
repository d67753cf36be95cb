"""The class loss and the box loss of the pyramid's levels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models.losses import GIoULoss, L1Loss, QualityFocalLoss, SmoothL1Loss, VarifocalLoss
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.loss import CutoffFocalLoss
from retina_plugin.models.protocol import Head
from retina_plugin.models.targets import Targets
from retina_plugin.ops import box_deltas, overlaps
from retina_plugin.ops.candidates import anchor_rows
from retina_plugin.ops.constants import widen
from retina_plugin.ops.focal import dense_targets
from retina_plugin.ops.matching import AnchorState


class BoxRows(NamedTuple):
    """The P anchors that the box loss looks at."""

    picked: Tensor | None  # (B, N) bool, or None for all of them.
    deltas: Tensor  # (P, 4) as predicted.
    anchors: Tensor  # (P, 4)
    boxes: Tensor  # (P, 4) that they should become.
    weights: Tensor  # (P, 4): 1 for an object anchor, else 0.


def as_rows(maps: Tensor, width: int) -> Tensor:
    """(B, anchors * width, H, W) maps as (B * H * W * anchors, width) rows."""
    return maps.permute(0, 2, 3, 1).reshape(-1, width)


def joined(maps: Sequence[Tensor]) -> Tensor:
    """The levels' (B, K, H, W) maps as one (B, K, cells, 1) map, with the anchors in order."""
    return torch.cat([level.flatten(2) for level in maps], dim=2)[..., None]


def box_rows(deltas: Tensor, targets: Targets, pick: bool) -> BoxRows:
    """With `pick`, only the object anchors. Counting those would make a GPU wait."""
    is_object = targets.is_object
    if pick:
        batch, _, height, width = deltas.shape
        rows = widen(anchor_rows(deltas, is_object.view(batch, height, width, -1)))
        image, anchor = is_object.nonzero(as_tuple=True)
        boxes = targets.boxes[targets.box[image, anchor]]
        return BoxRows(is_object, rows, targets.anchors[anchor], boxes, torch.ones_like(rows))
    weights = is_object.reshape(-1, 1).expand(-1, 4).float()
    anchors = targets.anchors.repeat(len(deltas), 1)
    boxes = targets.boxes[targets.box.flatten()]
    return BoxRows(None, widen(as_rows(deltas, 4)), anchors, boxes, weights)


def decoded(head: Head, rows: BoxRows) -> Tensor:
    """The (P, 4) xyxy boxes that the rows predict."""
    coder = head.bbox_coder
    if type(coder) is DeltaXYWHBBoxCoder and not coder.add_ctr_clamp:
        return box_deltas.decode(rows.anchors, rows.deltas, tuple(coder.means), tuple(coder.stds))
    return get_box_tensor(coder.decode(rows.anchors, rows.deltas))


def _compared(head: Head, rows: BoxRows) -> tuple[Tensor, Tensor]:
    """What the box loss compares: deltas or decoded boxes, as predicted and as wanted."""
    coder = head.bbox_coder
    if head.reg_decoded_bbox:
        return decoded(head, rows), rows.boxes
    if type(coder) is not DeltaXYWHBBoxCoder:
        return rows.deltas, coder.encode(rows.anchors, rows.boxes)
    means, stds = tuple(coder.means), tuple(coder.stds)
    return rows.deltas, box_deltas.encode(rows.anchors, rows.boxes, means, stds)


def box_loss(head: Head, rows: BoxRows, normaliser: Tensor) -> Tensor:
    """The head's `loss_bbox` over these rows."""
    return head.loss_bbox(*_compared(head, rows), rows.weights, avg_factor=normaliser)


def box_losses(head: Head, rows: BoxRows, on_level: Tensor, normaliser: Tensor) -> list[Tensor]:
    """`box_loss` for each level, given the (levels, N) mask of its anchors.

    The usual losses are computed once for all levels, since a GPU's time goes on the number of
    steps. They also skip stock's question whether any weight is above 0, which makes it wait.
    """
    loss = head.loss_bbox
    if rows.picked is None:
        on_level = on_level.repeat(1, len(rows.deltas) // on_level.shape[1])
    else:
        on_level = on_level[:, rows.picked.nonzero()[:, 1]]
    if type(loss) not in (L1Loss, SmoothL1Loss, GIoULoss) or loss.reduction != 'mean':
        levels = (rows._replace(weights=rows.weights * mask[:, None]) for mask in on_level)
        return [box_loss(head, level, normaliser) for level in levels]
    if type(loss) is GIoULoss:
        each = loss.loss_weight * (1 - box_deltas.giou(*_compared(head, rows), loss.eps))
    elif len(rows.deltas):
        each = loss(*_compared(head, rows), reduction_override='none').sum(dim=1)
    else:  # For no rows, those give a scalar.
        each = rows.deltas.sum(dim=1)
    totals = (each * rows.weights[:, 0] * on_level).sum(dim=1)
    return list(totals / (normaliser + torch.finfo(torch.float32).eps))  # As stock divides.


@torch.no_grad()
def object_scores(head: Head, rows: BoxRows, targets: Targets) -> Tensor | None:
    """(B, N) soft targets of the object anchors, or None where all are 1.

    The target is the box's score in the data, times the IoU if `soft_target` asks for it, and is
    then smoothed.
    """
    scores = None if targets.scores is None else targets.scores[targets.box]
    if head.soft_target is None and not head.label_smoothing:
        return scores
    if scores is None:
        scores = torch.ones_like(targets.box, dtype=torch.float32)
    if head.soft_target is not None:
        found = decoded(head, rows) if head.soft_target == 'iou' else rows.anchors
        iou = overlaps.iou(overlaps.columns(found.float()), overlaps.columns(rows.boxes))
        if rows.picked is None:
            scores *= iou.view_as(scores)
        else:
            scores[rows.picked] *= iou
    return scores * (1 - head.label_smoothing) + head.label_smoothing / 2


def class_loss(
    head: Head, logits: Tensor, targets: Targets, scores: Tensor | None, normaliser: Tensor
) -> Tensor:
    """The head's `loss_cls`, given targets in the form that it takes."""
    loss, background = head.loss_cls, head.label_smoothing / 2
    labels = targets.labels[targets.box]
    weights = (targets.state != AnchorState.IGNORE).float()
    if (object_weight := head.train_cfg.get('pos_weight', -1)) > 0:
        weights.masked_fill_(targets.is_object, object_weight)
    if isinstance(loss, CutoffFocalLoss) and loss.takes_maps:
        labelled = targets.labelled
        return loss.on_map(logits, labels, weights, scores, background, normaliser, labelled)

    rows = widen(as_rows(logits, head.cls_out_channels))
    labels, weights = labels.flatten(), weights.flatten()
    scores = None if scores is None else scores.flatten()
    wanted: Tensor | tuple[Tensor, Tensor] = labels
    if isinstance(loss, QualityFocalLoss):
        wanted = labels, torch.ones_like(weights) if scores is None else scores
    elif head.use_sigmoid_cls and (scores is not None or isinstance(loss, VarifocalLoss)):
        wanted = dense_targets(labels, head.num_classes, scores, background)
        weights = weights[:, None].expand_as(rows)
    if targets.labelled is not None:
        if not isinstance(loss, CutoffFocalLoss):
            raise UserError(
                f'{type(loss).__name__} cannot leave out the classes that a data set does not '
                "label. Use loss_cls type='CutoffFocalLoss'."
            )
        counted = targets.labelled[:, None] | targets.is_object[..., None]
        weights = weights.view(len(rows), -1) * counted.flatten(0, 1)
    return loss(rows, wanted, weights, avg_factor=normaliser)
