"""MMDetection's two GHM losses (Li et al., 2019), with all bins counted at once.

MMDetection's versions loop over the bins, and wait for a GPU at each one. These take the same
config keys and give the same results.
"""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.losses import GHMC, GHMR
from mmdet.models.losses.utils import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor

from retina_plugin.ops.class_targets import dense_targets


@torch.no_grad()
def _inverse_density(loss: GHMC | GHMR, gradient_norms: Tensor, valid: Tensor) -> Tensor:
    """Each element's weight: 1 / (elements in its bin * bins in use)."""
    bin_indices = torch.bucketize(gradient_norms.contiguous(), loss.edges, right=True)
    is_counted = valid & (bin_indices <= loss.bins)
    # Real bins are numbered from 1 to `loss.bins`. Elements that don't count go to bin 0.
    bin_indices *= is_counted
    histogram = bin_indices.double().histc(loss.bins + 1, min=0, max=loss.bins + 1)
    counts = histogram[1:].float()
    in_use = counts > 0
    if loss.momentum > 0:
        running_counts = loss.momentum * loss.acc_sum + (1 - loss.momentum) * counts
        loss.acc_sum.copy_(torch.where(in_use, running_counts, loss.acc_sum))
        counts = loss.acc_sum
    bin_weights = torch.where(in_use, 1 / (counts * in_use.sum()), 0)
    bin_weights = F.pad(bin_weights, (1, 0))  # Bin 0 has no weight.
    return bin_weights[bin_indices]


def _reduce(
    loss: GHMC | GHMR, losses: Tensor, weights: Tensor, num_valid: Tensor, reduction: str | None
) -> Tensor:
    """As in MMDetection, multiply by the number of valid elements and then average over them."""
    num_valid = num_valid.clamp(min=1)
    reduction = reduction or loss.reduction
    return loss.loss_weight * weight_reduce_loss(losses, weights * num_valid, reduction, num_valid)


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
        target = target.float()
        valid = label_weight > 0
        gradient_norms = (pred.detach().sigmoid() - target).abs()
        weights = _inverse_density(self, gradient_norms, valid)
        losses = F.binary_cross_entropy_with_logits(pred, target, reduction='none')
        return _reduce(self, losses, weights, valid.sum(), reduction_override)


@MODELS.register_module()
class BatchedGHMR(GHMR):
    """A smooth L1 loss, weighted by one over the density of the gradient's size."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        label_weight: Tensor,
        avg_factor: Any = None,
        reduction_override: str | None = None,
    ) -> Tensor:
        """The loss of (N, 4) box offsets."""
        error = pred - target
        smooth_length = torch.sqrt(error * error + self.mu * self.mu)
        gradient_norms = (error / smooth_length).abs()
        weights = _inverse_density(self, gradient_norms, label_weight > 0)
        losses = smooth_length - self.mu
        return _reduce(self, losses, weights, label_weight.sum(), reduction_override)
