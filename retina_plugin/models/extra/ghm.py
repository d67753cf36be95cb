"""MMDetection's two GHM losses (Li et al., 2019), with all bins counted at once.

Stock's go through the bins one by one, and wait for a GPU at each. Keys and results are stock's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.losses import GHMC, GHMR
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor

from retina_plugin.ops.focal import dense_targets


@torch.no_grad()
def _inverse_density(loss: Any, slopes: Tensor, valid: Tensor) -> Tensor:
    """Each element's weight: one over the count of its bin of `slopes`, shared among the bins."""
    # Bin 0 is for the elements that don't count.
    place = torch.bucketize(slopes.contiguous(), loss.edges, right=True)
    place = place.mul_(valid & (place <= loss.bins))
    counts = place.double().histc(loss.bins + 1, min=0, max=loss.bins + 1)[1:].float()
    used = counts > 0
    if loss.momentum > 0:
        running = loss.momentum * loss.acc_sum + (1 - loss.momentum) * counts
        counts = loss.acc_sum.copy_(torch.where(used, running, loss.acc_sum))
    return F.pad(torch.where(used, 1 / (counts * used.sum()), 0), (1, 0))[place]


def _reduced(loss: Any, values: Tensor, weights: Tensor, total: Tensor, how: str | None) -> Tensor:
    total = total.clamp(min=1)
    how = how or loss.reduction
    return loss.loss_weight * weight_reduce_loss(values, weights * total, how, total)


@MODELS.register_module()
class BatchedGHMC(GHMC):
    """Cross entropy, weighted by one over the density of the gradient's size."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        label_weight: Tensor,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The loss of (N, C) logits, for (N,) labels or (N, C) targets."""
        if pred.dim() != target.dim():
            target = dense_targets(target, pred.shape[-1])
            label_weight = label_weight.view(-1, 1).expand_as(pred)
        target, valid = target.float(), label_weight > 0
        weights = _inverse_density(self, (pred.detach().sigmoid() - target).abs(), valid)
        values = F.binary_cross_entropy_with_logits(pred, target, reduction='none')
        return _reduced(self, values, weights, valid.sum(), reduction_override)


@MODELS.register_module()
class BatchedGHMR(GHMR):
    """A smooth L1 loss, weighted likewise."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        label_weight: Tensor,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """The loss of (N, 4) box offsets."""
        gap = pred - target
        length = torch.sqrt(gap * gap + self.mu * self.mu)
        weights = _inverse_density(self, (gap / length).abs(), label_weight > 0)
        return _reduced(self, length - self.mu, weights, label_weight.sum(), reduction_override)
