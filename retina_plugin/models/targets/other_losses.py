"""Calling any class loss on one level's rows, with the targets in a form that it takes."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models.loss import CutoffFocalLoss
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.class_targets import ClassTargets, dense_targets
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.layout import as_rows

_takes_dense: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def loss_on_rows(head: Head, logits: Tensor, targets: ClassTargets, **reduction: Any) -> Tensor:
    """The head's `loss_cls` on a (B, anchors * classes, H, W) map, for (B, N) targets.

    Args:
        reduction: The loss's `avg_factor`, or `reduction_override='none'` for a loss for each row.
    """
    loss = head.loss_cls
    classes = head.num_classes
    rows = widen(as_rows(logits, head.cls_out_channels))
    labels = targets.labels.flatten()
    weights = _row_weights(loss, targets, classes)

    if isinstance(loss, QualityFocalLoss):
        scores = torch.ones_like(weights) if targets.scores is None else targets.scores.flatten()
        return loss(rows, (labels, scores), weights, **reduction)
    if targets.scores is None and not isinstance(loss, VarifocalLoss):
        return loss(rows, labels, weights, **reduction)
    if head.use_sigmoid_cls and _takes_dense_targets(loss, rows):
        dense = targets.dense(classes).flatten(0, 1)
        dense_weights = weights.view(len(rows), -1).expand_as(rows)
        return loss(rows, dense, dense_weights, **reduction)
    return _soft_loss_from_labels(head, rows, targets, weights, **reduction)


def _row_weights(loss: nn.Module, targets: ClassTargets, classes: int) -> Tensor:
    """(rows,), or (rows, classes) if some image leaves classes unlabelled."""
    weights = targets.weights.flatten()
    if targets.labelled is None:
        return weights
    if not isinstance(loss, CutoffFocalLoss):
        raise UserError(
            f'{type(loss).__name__} cannot leave out the classes that a data set does not '
            "label. Use loss_cls type='CutoffFocalLoss'."
        )
    loss_mask = targets.loss_mask(classes).flatten(0, 1)  # (rows, classes)
    return weights[:, None] * loss_mask


def _soft_loss_from_labels(
    head: Head, rows: Tensor, targets: ClassTargets, weights: Tensor, **reduction: Any
) -> Tensor:
    """The loss for soft targets, from a loss that takes only integer labels.

    An object anchor with target y becomes two rows. One has the object's label and the weight y,
    and the other is background with the weight 1 - y. For cross entropy, the two rows add up to
    exactly the loss of the soft target.
    """
    if targets.background != 0:
        raise UserError(
            f'{type(head.loss_cls).__name__} takes only integer labels, which cannot hold '
            'label_smoothing. Remove it, or have the loss take (rows, classes) targets.'
        )
    assert targets.scores is not None
    labels = targets.labels.flatten()
    is_object = labels < head.num_classes
    label_share = torch.where(is_object, targets.scores.flatten(), 1)
    if weights.dim() == 2:
        label_share = label_share[:, None]

    background_labels = torch.full_like(labels[is_object], head.num_classes)
    background_share = 1 - label_share
    background_weights = weights[is_object] * background_share[is_object]
    losses = head.loss_cls(
        torch.cat([rows, rows[is_object]]),
        torch.cat([labels, background_labels]),
        torch.cat([weights * label_share, background_weights]),
        **reduction,
    )
    if reduction.get('reduction_override') != 'none':
        return losses
    by_anchor, background_losses = losses.split([len(rows), len(background_labels)])
    return by_anchor.index_put((is_object,), background_losses, accumulate=True)


def _takes_dense_targets(loss: nn.Module, like: Tensor) -> bool:
    """Whether the loss accepts one-hot targets. If it accepts labels too, the two must agree.

    MMDetection's losses don't declare this, so a copy of the loss is tried once on a few rows.
    """
    if type(loss) is CutoffFocalLoss or isinstance(loss, VarifocalLoss):
        return True
    if loss not in _takes_dense:
        classes = like.shape[1]
        row_count = classes + 2  # A row for each class, and two of background.
        labels = torch.arange(row_count, device=like.device).clamp(max=classes)
        logits = torch.linspace(-3, 1, row_count * classes).to(like)
        logits = logits.view(row_count, classes)
        from_labels = _trial_loss(loss, logits, labels)
        from_dense = _trial_loss(loss, logits, dense_targets(labels, classes))
        if from_dense is None:
            _takes_dense[loss] = False
        elif from_labels is None:
            _takes_dense[loss] = True
        else:
            _takes_dense[loss] = torch.allclose(from_dense, from_labels, rtol=1e-3)
    return _takes_dense[loss]


def _trial_loss(loss: nn.Module, logits: Tensor, target: Tensor) -> Tensor | None:
    """The summed loss, or None if the loss raises an error for this kind of target."""
    try:
        trial = copy.deepcopy(loss)  # Some losses keep running statistics.
        weights = torch.ones_like(target, dtype=logits.dtype)
        return trial.forward(logits, target, weights, avg_factor=logits.new_ones(())).sum()
    except Exception:  # The user's own code may raise anything.
        return None
