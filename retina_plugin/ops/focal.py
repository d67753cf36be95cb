"""Focal loss with a cutoff, written to be read. The fast versions are tested against this one."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from retina_plugin.ops.fast.constants import constant, widen

SMALLEST_GAP = 1e-6  # |y - p| counts as at least this, which keeps its gradient finite.


@dataclass(frozen=True)
class Focal:
    """The loss's settings. `gamma` and `alpha` may be tensors, so that they can be learned."""

    gamma: float | Tensor = 2.0
    # One value, or one for each class. None weights objects and background alike.
    alpha: tuple[float, ...] | Tensor | None = (0.25,)
    cutoff: float = 0.5
    quality: bool = False  # Focus by |y - p|, as quality focal loss does. See `focal_loss`.

    @property
    def may_be_learned(self) -> bool:
        """Whether a setting may need a gradient."""
        return isinstance(self.gamma, Tensor) or isinstance(self.alpha, Tensor)

    def alphas(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The object weight alpha and the background weight 1 - alpha, on the device of `like`."""
        if self.alpha is None:
            one = constant((1.0,), like)
            return one, one
        if isinstance(self.alpha, Tensor):
            alpha = self.alpha.to(like.device)
            return alpha, 1 - alpha
        complement = tuple(1 - alpha for alpha in self.alpha)
        return constant(self.alpha, like), constant(complement, like)


def focal_loss(logits: Tensor, targets: Tensor, focal: Focal) -> Tensor:
    """The loss of each element, in float32 or wider. With p = sigmoid(logit) and target y:

        alpha_t = alpha if y > cutoff, else 1 - alpha
        error   = 1 - p if y > cutoff, else p
        loss    = alpha_t * error^gamma * (-y log p - (1 - y) log(1 - p))

    For y = 0 or 1, that is the paper's -alpha_t (1 - p_t)^gamma log p_t.

    With `quality`, error = |y - p| (Li et al., 2020). That is the same for y = 0 or 1, and for a
    soft target it makes the loss least where p = y.

    Args:
        logits: (..., classes).
        targets: The same shape, in [0, 1].
    """
    x = widen(logits)
    y = widen(targets)
    cross_entropy = -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)

    is_object = y > focal.cutoff
    object_alpha, background_alpha = focal.alphas(x)
    alpha_t = torch.where(is_object, object_alpha, background_alpha)

    # In log space, gamma < 1 never meets the infinite gradient of 0^gamma.
    log_error = _log_soft_error(x, y) if focal.quality else _log_hard_error(x, is_object)
    return alpha_t * torch.exp(focal.gamma * log_error) * cross_entropy


def _log_hard_error(x: Tensor, is_object: Tensor) -> Tensor:
    """log(1 - p) for an object, and log(p) for background."""
    mirrored = torch.where(is_object, -x, x)  # 1 - sigmoid(x) equals sigmoid(-x).
    # At a logit of 100 the error is already 1. Larger logits would give inf * 0 in the gradient.
    return F.logsigmoid(mirrored.clamp(max=100))


def _log_soft_error(x: Tensor, y: Tensor) -> Tensor:
    """log |y - p|. Targets of 0 and 1 use `_log_hard_error`, which is exact for large logits."""
    log_hard_error = _log_hard_error(x, y == 1)
    gap = (y - x.sigmoid()).abs()
    log_soft_error = gap.clamp(min=SMALLEST_GAP).log()
    is_hard = (y == 0) | (y == 1)
    return torch.where(is_hard, log_hard_error, log_soft_error)
