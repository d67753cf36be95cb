"""Focal loss with a cutoff, written to be read. The fast versions are tested against this one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from retina_plugin.ops.fast.constants import constant, widen

SMALLEST_GAP = 1e-6  # |y - p| counts as at least this, which keeps its slope finite.


@dataclass(frozen=True)
class Focal:
    """The loss's settings. `alpha` holds one value, one for each class, or None for no balance."""

    gamma: float = 2.0
    alpha: tuple[float, ...] | None = (0.25,)
    cutoff: float = 0.5
    quality: bool = False

    def balance(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """alpha and 1 - alpha, each of shape (1,) or (classes,)."""
        if self.alpha is None:
            return constant((1.0,), logits), constant((1.0,), logits)
        return constant(self.alpha, logits), constant(tuple(1 - a for a in self.alpha), logits)


class Levels(NamedTuple):
    """Which of the pyramid's levels each anchor is on, for a loss that is summed level by level."""

    of_anchor: Tensor  # int8
    number: int

    def totals(self, values: Tensor) -> Tensor:
        """The (levels,) sums of `values`, which has the shape of `of_anchor`."""
        each = torch.arange(self.number, device=values.device)[:, None]
        return (values.flatten() * (self.of_anchor.flatten() == each)).sum(dim=1)


def focal_loss(logits: Tensor, targets: Tensor, focal: Focal) -> Tensor:
    """The loss of each element, in float32 or wider. With p = sigmoid(logit) and target y:

        weight = alpha * (1 - p)^gamma    if y > cutoff
                 (1 - alpha) * p^gamma    otherwise
        loss   = weight * (-y log p - (1 - y) log(1 - p))

    With `quality`, the object branch has |y - p| in place of 1 - p (Li et al., 2020), so that its
    loss is least where the score equals a soft target.

    Args:
        logits: (..., classes).
        targets: The same shape, in [0, 1].
    """
    x, y = widen(logits), widen(targets)
    cross_entropy = -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)

    is_object = y > focal.cutoff
    alpha_t = torch.where(is_object, *focal.balance(x))
    # log(1 - p_t). In log space, gamma < 1 never meets the infinite slope of 0^gamma. The clamp
    # acts where 1 - p_t is already 1, and keeps the largest logits from giving inf * 0.
    log_miss = F.logsigmoid(torch.where(is_object, -x, x).clamp(max=100))
    if focal.quality:
        log_gap = (y - x.sigmoid()).abs().clamp(min=SMALLEST_GAP).log()
        log_miss = torch.where(is_object, log_gap, log_miss)
    return alpha_t * torch.exp(focal.gamma * log_miss) * cross_entropy


def dense_targets(
    labels: Tensor, classes: int, scores: Tensor | None = None, background: float = 0.0
) -> Tensor:
    """(..., classes) targets: `scores` (or 1) at each label, and `background` elsewhere.

    A label equal to `classes` marks a background anchor.
    """
    at_label = labels[..., None] == torch.arange(classes, device=labels.device)
    return torch.where(at_label, 1.0 if scores is None else scores[..., None], background)
