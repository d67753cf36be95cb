"""The class loss and the box loss of one pyramid level."""

from typing import Any, NamedTuple

import torch
from mmdet.models.losses import L1Loss, QualityFocalLoss, SmoothL1Loss, VarifocalLoss
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.models.loss import CutoffFocalLoss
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


def decoded(head: Any, rows: BoxRows) -> Tensor:
    """The (P, 4) xyxy boxes that the rows predict."""
    return get_box_tensor(head.bbox_coder.decode(rows.anchors, rows.deltas))


def box_loss(head: Any, rows: BoxRows, normaliser: Tensor) -> Tensor:
    """The head's `loss_bbox`, on deltas or on decoded boxes."""
    coder = head.bbox_coder
    if head.reg_decoded_bbox:
        return head.loss_bbox(decoded(head, rows), rows.boxes, rows.weights, avg_factor=normaliser)
    if type(coder) is DeltaXYWHBBoxCoder:
        wanted = box_deltas.encode(rows.anchors, rows.boxes, tuple(coder.means), tuple(coder.stds))
    else:
        wanted = coder.encode(rows.anchors, rows.boxes)
    if type(head.loss_bbox) in (L1Loss, SmoothL1Loss) and head.loss_bbox.reduction == 'mean':
        # Given weights, these ask whether any is above 0, which makes a GPU wait.
        each = head.loss_bbox(rows.deltas, wanted, reduction_override='none')
        return weight_reduce_loss(each, rows.weights, 'mean', normaliser)
    return head.loss_bbox(rows.deltas, wanted, rows.weights, avg_factor=normaliser)


@torch.no_grad()
def object_scores(head: Any, rows: BoxRows, targets: Targets) -> Tensor | None:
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
    head: Any, logits: Tensor, targets: Targets, scores: Tensor | None, normaliser: Tensor
) -> Tensor:
    """The head's `loss_cls`, given targets in the form that it takes."""
    loss, background = head.loss_cls, head.label_smoothing / 2
    labels = targets.labels[targets.box]
    weights = (targets.state != AnchorState.IGNORE).float()
    if (object_weight := head.train_cfg.get('pos_weight', -1)) > 0:
        weights.masked_fill_(targets.is_object, object_weight)
    if isinstance(loss, CutoffFocalLoss) and loss.takes_maps:
        return loss.on_map(logits, labels, weights, scores, background, normaliser)

    rows = widen(as_rows(logits, head.cls_out_channels))
    labels, weights = labels.flatten(), weights.flatten()
    scores = None if scores is None else scores.flatten()
    wanted: Tensor | tuple[Tensor, Tensor] = labels
    if isinstance(loss, QualityFocalLoss):
        wanted = labels, torch.ones_like(weights) if scores is None else scores
    elif head.use_sigmoid_cls and (scores is not None or isinstance(loss, VarifocalLoss)):
        wanted = dense_targets(labels, head.num_classes, scores, background)
        weights = weights[:, None].expand_as(rows)
    return loss(rows, wanted, weights, avg_factor=normaliser)
