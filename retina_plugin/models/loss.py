"""`CutoffFocalLoss`, which stands in for MMDetection's `FocalLoss`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn

from retina_plugin.models.checks import loss as checks
from retina_plugin.models.fast.fallback import record_methods
from retina_plugin.ops.class_targets import ClassTargets, dense_targets
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.fast.focal_sum import focal_loss_sum
from retina_plugin.ops.focal import Focal, focal_loss


@MODELS.register_module()
@record_methods
class CutoffFocalLoss(nn.Module):
    """Focal loss, for p = sigmoid(logit) and a target y from 0 to 1. `ops/focal.py` computes it.

        weight = alpha * (1 - p)^gamma    if y > cutoff
                 (1 - alpha) * p^gamma    otherwise
        loss   = weight * (-y log p - (1 - y) log(1 - p))

    Args:
        use_sigmoid: Must be True. Stock heads read it from the config, so write it there.
        gamma: The focusing power, from 0 up. 0 gives cross entropy. It may be an `nn.Parameter`.
        alpha: The object branch's weight: a number, one for each class, or None for no balance.
            It may be an `nn.Parameter`.
        cutoff: Targets above it take the object branch.
        activated: The predictions are probabilities, not logits.
        one_pass: Set to False to always run the readable reference.
        quality: Put |y - p|^gamma in both branches, so that the loss is least where p = y. That
            changes nothing for y = 0 or 1. None means True while `PriorRetinaHead` passes soft
            targets, and False for every other call.

    Raises:
        UserError: A setting is out of range.
    """

    def __init__(
        self,
        use_sigmoid: bool = True,
        gamma: float | Tensor = 2.0,
        alpha: float | Sequence[float] | Tensor | None = 0.25,
        cutoff: float = 0.5,
        reduction: str = 'mean',
        loss_weight: float = 1.0,
        activated: bool = False,
        one_pass: bool = True,
        quality: bool | None = None,
    ) -> None:
        super().__init__()
        self.use_sigmoid = use_sigmoid
        self.gamma = gamma
        self.alpha = alpha
        self.cutoff = cutoff
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.activated = activated
        self.one_pass = one_pass
        self.quality = quality
        # Decides `quality` where that is None. The context `quality_by_default` below sets it.
        self.head_passes_soft_targets = False
        checks.check_settings(self)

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
            target: (N,) integer labels with C for background, or (N, C) targets in [0, 1], or a
                pair of (N,) labels and (N,) scores as in `QualityFocalLoss`. For a pair, each
                row's losses are summed over its classes before the reduction.
            weight: (N,), (N, 1), (N, C) or (N * C,).
            avg_factor: Divides the sum, instead of the number of elements.
        """
        reduction = checks.checked_reduction(reduction_override or self.reduction)
        weight = checks.checked_weight(weight, pred)
        checks.check_target(target, pred)
        classes = pred.shape[-1]
        focal = self.settings(classes)
        logits = torch.logit(widen(pred), eps=1e-7) if self.activated else pred

        if isinstance(target, tuple | list):
            labels, scores = target
            soft_targets = dense_targets(labels, classes, scores)
            losses = _weighted_loss(logits, soft_targets, weight, focal).sum(dim=-1)
        elif target.shape == logits.shape:
            losses = _weighted_loss(logits, target, weight, focal)
        elif self.one_pass and reduction != 'none' and _is_weighted_by_row(logits, weight):
            losses = _summed_in_one_pass(logits, target, weight, focal)
            if reduction == 'mean' and avg_factor is None:
                losses = losses / max(1, logits.numel())
        else:
            losses = _weighted_loss(logits, dense_targets(target, classes), weight, focal)

        if losses.numel() == 0 and reduction == 'mean':
            return losses.sum()  # 0, where a mean would be NaN.
        return self.loss_weight * weight_reduce_loss(losses, None, reduction, avg_factor)

    def settings(self, classes: int) -> Focal:
        """The settings as they are now, since a hook may change them during training."""
        quality = self.head_passes_soft_targets if self.quality is None else self.quality
        return Focal(self.gamma, checks.checked_alpha(self.alpha, classes), self.cutoff, quality)

    def extra_repr(self) -> str:
        return f'gamma={self.gamma}, alpha={self.alpha}, cutoff={self.cutoff}'


@contextmanager
def quality_by_default(loss: nn.Module) -> Iterator[None]:
    """Within the block, `quality=None` means True for each `CutoffFocalLoss` in `loss`.

    This switch is not an argument of `forward`, so a subclass or a wrapper need not pass it on.
    """
    focal_losses = [module for module in loss.modules() if isinstance(module, CutoffFocalLoss)]
    for module in focal_losses:
        module.head_passes_soft_targets = True
    try:
        yield
    finally:
        for module in focal_losses:
            module.head_passes_soft_targets = False


def _weighted_loss(logits: Tensor, targets: Tensor, weight: Tensor | None, focal: Focal) -> Tensor:
    losses = focal_loss(logits, targets, focal)
    return losses if weight is None else losses * weight


def _is_weighted_by_row(logits: Tensor, weight: Tensor | None) -> bool:
    has_one_weight_per_row = weight is None or weight.shape[-1] == 1
    return logits.dim() == 2 and has_one_weight_per_row


def _summed_in_one_pass(
    logits: Tensor, labels: Tensor, weight: Tensor | None, focal: Focal
) -> Tensor:
    """The sum of `_weighted_loss` for (N, C) logits and (N,) labels, with no dense targets."""
    # `focal_loss_sum` has a last axis for a map's cells. A row is a map with one cell.
    logits = logits[..., None]  # (N, C, 1)
    labels = labels[:, None]  # (N, 1)
    weights = torch.ones_like(labels) if weight is None else weight
    return focal_loss_sum(logits, ClassTargets(labels, weights), focal)
