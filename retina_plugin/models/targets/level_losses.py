"""The class loss and the box loss of the pyramid's levels.

The usual losses take a fast path. Any other is called for each level, with what stock gives it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from mmdet.models.losses import GIoULoss, L1Loss, QualityFocalLoss, SmoothL1Loss, VarifocalLoss
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.assigner import reads_predictions
from retina_plugin.models.fast.fallback import overrides, remembered, steps_aside, watchers
from retina_plugin.models.loss import EPS, CutoffFocalLoss
from retina_plugin.models.targets.building import Targets
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops import box_deltas
from retina_plugin.ops.extra.aligned import Predictions
from retina_plugin.ops.fast.candidates import anchor_rows
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.focal import Levels, dense_targets
from retina_plugin.ops.matching import AnchorState

_USUAL_BOX_LOSSES = tuple(map(remembered, (L1Loss, SmoothL1Loss, GIoULoss)))
remembered(DeltaXYWHBBoxCoder)


def unusual_class_loss(head: Head) -> Iterator[str]:
    """Whatever needs `loss_cls` to be called on each level's rows, in words."""
    if not isinstance(head.loss_cls, CutoffFocalLoss):
        yield f'loss_cls is {type(head.loss_cls).__name__}'
    elif not head.loss_cls.takes_maps:
        yield 'of the one_pass, reduction or activated of loss_cls'
    yield from watchers(head.loss_cls)


def unusual_box_loss(head: Head) -> Iterator[str]:
    """Whatever needs `loss_bbox` to be called on each level's rows, in words."""
    if type(head.loss_bbox) not in _USUAL_BOX_LOSSES or head.loss_bbox.reduction != 'mean':
        yield f'loss_bbox is {type(head.loss_bbox).__name__}'
    yield from watchers(head.loss_bbox)


def as_rows(maps: Tensor, width: int) -> Tensor:
    """(B, anchors * width, H, W) maps as (B * H * W * anchors, width) rows."""
    return maps.permute(0, 2, 3, 1).reshape(-1, width)


def _joined(maps: Sequence[Tensor]) -> Tensor:
    """(B, K, H, W) maps as one (B, K, cells, 1) map, channels-last, with the anchors in order."""
    if len(maps) == 1:
        return maps[0]
    return torch.cat([level.flatten(2).mT for level in maps], dim=1).mT[..., None]


@dataclass(frozen=True)
class BoxRows:
    """P anchors, with the boxes that they predict and those that they should."""

    head: Head
    deltas: Tensor  # (P, 4) as predicted.
    anchors: Tensor  # (P, 4)
    boxes: Tensor  # (P, 4) that they should become.

    @cached_property
    def _coding(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """The means and spreads of stock's usual coder, whose own methods make a GPU wait."""
        coder = self.head.bbox_coder
        usual = type(coder) is DeltaXYWHBBoxCoder and not coder.add_ctr_clamp
        if not usual or any(overrides(coder, 'encode', 'decode')):
            return None
        return tuple(coder.means), tuple(coder.stds)

    @cached_property
    def predicted(self) -> Tensor:
        """(P, 4) xyxy."""
        if self._coding:
            return box_deltas.decode(self.anchors, self.deltas, *self._coding)
        return get_box_tensor(self.head.bbox_coder.decode(self.anchors, self.deltas))

    @cached_property
    def areas(self) -> tuple[Tensor, Tensor, Tensor]:
        """`shared_areas` of the predicted and the wanted boxes."""
        return box_deltas.shared_areas(self.predicted, self.boxes)

    def compared(self) -> tuple[Tensor, Tensor]:
        """What the box loss compares: deltas or decoded boxes, as predicted and as wanted."""
        if self.head.reg_decoded_bbox:
            return self.predicted, self.boxes
        if self._coding:
            return self.deltas, box_deltas.encode(self.anchors, self.boxes, *self._coding)
        return self.deltas, self.head.bbox_coder.encode(self.anchors, self.boxes)

    def soft_target(self) -> Tensor | None:
        """The (P,) IoU that the head's `soft_target` asks for, with no gradient."""
        if self.head.soft_target is None:
            return None
        by_anchor = self.head.soft_target == 'anchor_iou'
        shared, union, _ = (
            box_deltas.shared_areas(self.anchors, self.boxes) if by_anchor else self.areas
        )
        return (shared.detach() / union.detach().clamp(min=1e-6)).float()


@torch.no_grad()
def predictions(
    head: Head, logits: Sequence[Tensor], deltas: Sequence[Tensor], anchors: Tensor
) -> Predictions | None:
    """Every anchor's scores and box, if the assigner reads them."""
    if not reads_predictions(head.assigner):
        return None
    images, every = len(logits[0]), anchors.repeat(len(logits[0]), 1)
    boxes = BoxRows(head, widen(as_rows(_joined(deltas), 4)), every, every).predicted
    rows = widen(as_rows(_joined(logits), head.cls_out_channels))
    scores = rows.sigmoid() if head.use_sigmoid_cls else rows.softmax(dim=1)
    return Predictions(scores.unflatten(0, (images, -1)), boxes.unflatten(0, (images, -1)))


def losses(
    head: Head,
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    targets: Targets,
    normaliser: Tensor,
) -> tuple[list[Tensor], list[Tensor]]:
    """The class and box losses of each level.

    Args:
        logits, deltas: Each level's map or, for the usual losses, one map that holds them all.
    """
    counts = [level[0, 0].numel() * head.num_base_priors for level in logits]
    box_losses, iou = _box_losses(head, _joined(deltas), targets, counts, normaliser)
    scores = object_scores(
        head, None if targets.scores is None else targets.scores[targets.box], iou
    )
    labels = targets.labels[targets.box]
    weights = (targets.state != AnchorState.IGNORE).float()
    if (object_weight := head.train_cfg.get('pos_weight', -1)) > 0:
        weights.masked_fill_(targets.is_object, object_weight)
    if scores is None and head.label_smoothing:
        scores = object_scores(head, torch.ones_like(weights), None)
    rest = normaliser, targets.labelled
    if takes_gpu_path(labels.device) and not any(unusual_class_loss(head)):
        joined = _joined(logits), labels, weights, scores, head.label_smoothing / 2
        return list(head.loss_cls.on_map(*joined, *rest, targets.levels)), box_losses
    by_level = [None] * len(counts) if scores is None else scores.split(counts, dim=1)
    levels = zip(logits, labels.split(counts, dim=1), weights.split(counts, dim=1), by_level)
    return [class_loss(head, *level, *rest) for level in levels], box_losses


def _box_losses(
    head: Head, deltas: Tensor, targets: Targets, counts: list[int], normaliser: Tensor
) -> tuple[list[Tensor], Tensor | None]:
    """Each level's box loss, and the (B, N) `soft_target` IoUs."""
    is_object, levels, loss = targets.is_object, targets.levels, head.loss_bbox
    by_level = steps_aside(head, 'The one-pass box loss', unusual_box_loss(head))
    # Counting the object anchors would make a GPU wait, so there every anchor goes through.
    picks = not by_level and not takes_gpu_path(deltas.device)
    if picks:
        image, anchor = is_object.nonzero(as_tuple=True)
        predicted = anchor_rows(deltas, is_object.view(len(deltas), *deltas.shape[2:], -1))
        anchors, box = targets.anchors[anchor], targets.box[image, anchor]
    else:
        predicted, box = as_rows(deltas, 4), targets.box.flatten()
        anchors = targets.anchors.expand(len(deltas), -1, -1).flatten(0, 1)
    rows = BoxRows(head, widen(predicted), anchors, targets.boxes[box])
    iou = quality = targets.quality
    if quality is None and (iou := rows.soft_target()) is not None:
        iou = iou.new_zeros(is_object.shape).masked_scatter_(is_object, iou) if picks else iou
        iou = iou.view_as(is_object)

    if by_level:
        found, wanted = (each.view(*is_object.shape, 4) for each in rows.compared())
        weights = is_object[..., None].expand_as(found).float()
        wanted, weights = (
            wanted * weights,
            weights if quality is None else weights * quality[..., None],
        )
        parts = (each.split(counts, dim=1) for each in (found, wanted, weights))
        flat = ([each.flatten(0, 1) for each in level] for level in zip(*parts))
        return [loss(*level, avg_factor=normaliser) for level in flat], iou
    if type(loss) is GIoULoss:
        areas = rows.areas if head.reg_decoded_bbox else box_deltas.shared_areas(*rows.compared())
        each = loss.loss_weight * (1 - box_deltas.giou(*areas, loss.eps))
    elif len(predicted):
        each = loss(*rows.compared(), reduction_override='none').sum(dim=1)
    else:  # For no rows, those give a scalar.
        each = rows.deltas.sum(dim=1)
    if quality is not None:
        each = each * (quality[image, anchor] if picks else quality.flatten())
    if picks:
        totals = Levels(levels.of_anchor[anchor], levels.number).totals(each)
    else:
        totals = levels.totals((each.view_as(is_object) * is_object).sum(dim=0))
    return list(totals / (normaliser + EPS)), iou


def object_scores(head: Head, given: Tensor | None, iou: Tensor | None) -> Tensor | None:
    """The object anchors' soft targets: the box's score in the data times the IoU, smoothed."""
    scores = iou if given is None else given if iou is None else given * iou
    if scores is None or not head.label_smoothing:
        return scores
    return scores * (1 - head.label_smoothing) + head.label_smoothing / 2


def class_loss(
    head: Head,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    normaliser: Tensor,
    labelled: Tensor | None = None,
) -> Tensor:
    """The head's `loss_cls` on one level, given its (B, N) targets in the form that it takes."""
    loss, background = head.loss_cls, head.label_smoothing / 2
    if not steps_aside(head, 'The one-pass class loss', unusual_class_loss(head)):
        return loss.on_map(logits, labels, weights, scores, background, normaliser, labelled)

    rows, is_object = widen(as_rows(logits, head.cls_out_channels)), labels < head.num_classes
    labels, weights = labels.flatten(), weights.flatten()
    scores = None if scores is None else scores.flatten()
    wanted: Tensor | tuple[Tensor, Tensor] = labels
    if isinstance(loss, QualityFocalLoss):
        wanted = labels, torch.ones_like(weights) if scores is None else scores
    elif head.use_sigmoid_cls and (scores is not None or isinstance(loss, VarifocalLoss)):
        wanted = dense_targets(labels, head.num_classes, scores, background)
        weights = weights[:, None].expand_as(rows)
    if labelled is not None:
        if not isinstance(loss, CutoffFocalLoss):
            raise UserError(
                f'{type(loss).__name__} cannot leave out the classes that a data set does not '
                "label. Use loss_cls type='CutoffFocalLoss'."
            )
        counted = labelled[:, None] | is_object[..., None]
        weights = weights.view(len(rows), -1) * counted.flatten(0, 1)
    return loss(rows, wanted, weights, avg_factor=normaliser)
