"""`CutoffFocalLoss`, which stands in for MMDetection's `FocalLoss`."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn

from retina_plugin.errors import UserError
from retina_plugin.models.fast.fallback import remembered
from retina_plugin.models.fast.guards import require
from retina_plugin.ops.fast.focal_sum import focal_loss_map_sum, focal_loss_sum
from retina_plugin.ops.focal import Focal, Levels, dense_targets, focal_loss

EPS = torch.finfo(torch.float32).eps  # Stock's losses add this to what they divide by.
_REDUCTIONS = ('none', 'mean', 'sum')


class _BadOverride(UserError, AssertionError):
    """Stock losses assert this, so their callers catch an AssertionError."""


@MODELS.register_module()
@remembered
class CutoffFocalLoss(nn.Module):
    """Focal loss whose branch is picked by `target > cutoff`. The formula is in `ops/focal.py`.

    Args:
        use_sigmoid: Must be True. Stock heads read it from the config, so write it there.
        gamma: The focusing power, from 0 up. 0 gives cross entropy.
        alpha: The object branch's weight: a number, one for each class, or None for no balance.
        cutoff: Targets above it take the object branch.
        activated: The predictions are probabilities, not logits.
        one_pass: Set to False to always run the readable reference.
        quality: The object branch focuses on the score's distance from its soft target, not from
            1. With `cutoff=0` and `alpha=None`, that is quality focal loss.

    Raises:
        UserError: A setting is out of range.
    """

    def __init__(
        self,
        use_sigmoid: bool = True,
        gamma: float = 2.0,
        alpha: float | Sequence[float] | None = 0.25,
        cutoff: float = 0.5,
        reduction: str = 'mean',
        loss_weight: float = 1.0,
        activated: bool = False,
        one_pass: bool = True,
        quality: bool = False,
    ) -> None:
        super().__init__()
        if not use_sigmoid:
            raise UserError('CutoffFocalLoss has no softmax form: set use_sigmoid=True.')
        if not (isinstance(gamma, Real) and 0 <= float(gamma) < math.inf):
            raise UserError(f'gamma must be a number from 0 up, not {gamma!r}.')
        if not (isinstance(cutoff, Real) and 0 <= float(cutoff) < 1):
            raise UserError(f'cutoff must be from 0 to below 1, not {cutoff!r}.')
        if reduction not in _REDUCTIONS:
            raise UserError(f'reduction must be one of {_REDUCTIONS}, not {reduction!r}.')
        _alphas(alpha)
        self.use_sigmoid = True
        self.gamma: float = gamma
        self.alpha: float | Sequence[float] | None = alpha
        self.cutoff: float = cutoff
        self.reduction: str = reduction
        self.loss_weight: float = loss_weight
        self.activated: bool = activated
        self.one_pass: bool = one_pass
        self.quality: bool = quality

    def forward(
        self,
        pred: Tensor,
        target: Tensor | tuple[Tensor, Tensor],
        weight: Tensor | None = None,
        avg_factor: float | Tensor | None = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """The loss, in float32 for half-precision input too.

        Args:
            pred: (N, C) logits.
            target: (N,) integer labels with C for background, or (N, C) targets in [0, 1]. Or (N,)
                labels and their scores, as GFL gives: a row's classes then count as one element.
            weight: (N,), (N, 1), (N, C) or (N * C,).
            avg_factor: Divides the sum, in place of the number of elements.
        """
        reduction = reduction_override or self.reduction
        if reduction not in _REDUCTIONS:
            raise _BadOverride(
                f'reduction_override must be one of {_REDUCTIONS}, not {reduction!r}.'
            )
        classes = pred.shape[-1]
        focal = self.settings(classes)
        if self.activated:
            pred = torch.logit(pred.float(), eps=1e-7)
        if weight is not None and weight.shape != pred.shape:
            weight = _broadcastable(weight, pred)

        if isinstance(target, tuple | list):
            labels, scores = target
            _require_labels(labels, classes)
            loss = focal_loss(pred, dense_targets(labels, classes, scores), focal)
            loss = (loss if weight is None else loss * weight).sum(dim=-1)
            return self._reduced(loss, None, reduction, avg_factor)
        if target.shape == pred.shape:
            # A NaN passes: it comes from a diverged model, which the training loop reports.
            require(~((target < 0) | (target > 1)), 'Dense targets must lie in [0, 1].')
        elif target.shape != pred.shape[:-1] or target.is_floating_point():
            raise UserError(
                f'For predictions of shape {tuple(pred.shape)}, target must have that shape or be '
                f'integer labels, one a row. It is {target.dtype} of shape {tuple(target.shape)}.'
            )
        else:
            _require_labels(target, classes)
            per_anchor = weight is None or weight.shape[-1] == 1
            if self.one_pass and per_anchor and reduction != 'none' and pred.dim() == 2:
                labels = target[:, None]
                weights = torch.ones_like(labels) if weight is None else weight
                total = focal_loss_sum(pred[..., None], labels, weights, None, 0.0, focal)
                if reduction == 'mean' and avg_factor is None:
                    total = total / max(1, pred.numel())
                return self.loss_weight * weight_reduce_loss(total, None, reduction, avg_factor)
            target = dense_targets(target, classes)

        return self._reduced(focal_loss(pred, target, focal), weight, reduction, avg_factor)

    def _reduced(
        self, loss: Tensor, weight: Tensor | None, reduction: str, avg_factor: float | Tensor | None
    ) -> Tensor:
        if not loss.numel() and reduction == 'mean':
            return loss.sum()
        return self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)

    @property
    def takes_maps(self) -> bool:
        """Whether `on_map` gives what `forward` would, with these settings."""
        return self.one_pass and self.reduction == 'mean' and not self.activated

    def on_map(
        self,
        logits: Tensor,
        labels: Tensor,
        weights: Tensor,
        scores: Tensor | None,
        background: float,
        avg_factor: Tensor,
        labelled: Tensor | None = None,
        levels: Levels | None = None,
    ) -> Tensor:
        """The loss on a conv's output as it lies. `focal_loss_map_sum` gives the shapes."""
        focal = self.settings(logits[0].numel() // labels.shape[1])
        given = logits, labels, weights, scores, background, focal, labelled, levels
        return focal_loss_map_sum(*given) * (self.loss_weight / (avg_factor + EPS))

    def settings(self, classes: int) -> Focal:
        """The current gamma, alpha and cutoff, checked against the number of classes."""
        alpha = _alphas(self.alpha)
        if alpha is not None and len(alpha) not in (1, classes):
            raise UserError(f'alpha has {len(alpha)} values, but there are {classes} classes.')
        return Focal(self.gamma, alpha, self.cutoff, self.quality)

    def extra_repr(self) -> str:
        return f'gamma={self.gamma}, alpha={self.alpha}, cutoff={self.cutoff}'


def _require_labels(labels: Tensor, classes: int) -> None:
    require(
        (labels >= 0) & (labels <= classes),
        f'Labels must be from 0 to {classes}, where {classes} is background.',
    )


def _alphas(alpha: float | Sequence[float] | None) -> tuple[float, ...] | None:
    if alpha is None:
        return None
    try:
        values = tuple(np.asarray(alpha, dtype=float).flatten().tolist())
    except (TypeError, ValueError):
        values = ()
    if not values or not all(0 <= value <= 1 for value in values):
        raise UserError(f'alpha must be in [0, 1], a list of such numbers, or None, not {alpha!r}.')
    return values


def _broadcastable(weight: Tensor, pred: Tensor) -> Tensor:
    if weight.numel() == pred.numel():
        return weight.reshape(pred.shape) if len(weight) or weight.dim() > 1 else weight[:, None]
    if weight.shape in (pred.shape[:-1], (*pred.shape[:-1], 1)):
        return weight.reshape(*pred.shape[:-1], 1)
    raise UserError(
        f'A weight of shape {tuple(weight.shape)} does not fit predictions of {tuple(pred.shape)}.'
    )
