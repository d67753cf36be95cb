"""The focal loss with no gradient on a CPU, as validation asks for it.

Nearly every anchor is background that scores low in all classes. With gamma = 2 and the odds
u = exp(logit), its loss is a short power series, which takes one exponential and no logarithm:

    p^2 * -log(1 - p) = u^3 - 5/2 u^4 + 13/3 u^5 - 77/12 u^6 + ...

Every other anchor goes through `blockwise_sum`.
"""

import math

import torch
from torch import Tensor

from retina_plugin.ops.class_targets import ClassTargets
from retina_plugin.ops.fast.focal_blocks import blocks_of, blockwise_sum
from retina_plugin.ops.focal import Focal

_HIGHEST_LOGIT = -3.0  # The series is used for an anchor whose logits are all at most this.
# The last coefficient is adjusted from -77/12 to make up for the terms that are left out. Up to
# `_HIGHEST_LOGIT`, the relative error is then under 5 in a million.
_COEFFICIENTS = (1, -5 / 2, 13 / 3, -6.04)
_FEWEST_LOGITS = 1 << 18  # With fewer logits than this, the series saves no time.
# Four times `blockwise_sum`'s block. The series has fewer temporaries, so it still stays in cache.
_BLOCK_PER_THREAD = 1 << 18


def suits_series(logits: Tensor, targets: ClassTargets, focal: Focal) -> bool:
    """Whether `series_sum` is valid for these arguments, and faster than `blockwise_sum`."""
    needs_grad = logits.requires_grad and torch.is_grad_enabled()
    is_large_float32 = logits.dtype == torch.float32 and logits.numel() >= _FEWEST_LOGITS
    has_one_alpha = focal.alpha is None or len(focal.alpha) == 1
    has_plain_background = targets.background == 0 and targets.labelled is None
    is_valid = bool(focal.gamma == 2) and has_one_alpha and has_plain_background
    return is_valid and is_large_float32 and not needs_grad


def series_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """What `blockwise_sum` gives, for its (outer, classes, inner) logits."""
    classes = logits.shape[1]
    is_background = (targets.labels == classes) & (targets.weights == 1)
    is_easy = is_background & (logits.amax(dim=1) <= _HIGHEST_LOGIT)
    with torch.autocast('cpu', enabled=False):
        power_sums = _power_sums(logits, is_easy)
    _, background_alpha = focal.alphas(logits)
    terms = power_sums * power_sums.new_tensor(_COEFFICIENTS)
    total = background_alpha[0] * terms.sum()

    outer, inner = (~is_easy).nonzero(as_tuple=True)
    if len(outer) == 0:
        return total
    other_logits = logits[outer, :, inner, None]  # (anchors, classes, 1)
    other_targets = targets.rearranged(lambda values: values[outer, inner, None])
    return total + blockwise_sum(other_logits, other_targets, focal)


def _power_sums(logits: Tensor, counted: Tensor) -> Tensor:
    """The sums of u^3, u^4, u^5 and u^6 over the (outer, inner) anchors that are `counted`."""
    # Adding -inf to the logits of an anchor that is not counted makes its odds 0.
    shifts = torch.where(counted, 0.0, -math.inf)[:, None, :]  # (outer, 1, inner)
    sums = []
    for rows, classes in blocks_of(logits.shape, _BLOCK_PER_THREAD):
        # exp(logit) is computed as 2^(logit * log2(e)), which is faster.
        # exponents = shifts + logits * log2(e). This `alpha` is torch's multiplier, not ours.
        exponents = torch.add(shifts[rows], logits[rows, classes], alpha=math.log2(math.e))
        odds = exponents.exp2_().flatten()
        squares = odds * odds
        sums += [squares.dot(odds), squares.dot(squares)]  # u^3 and u^4
        cubes = odds.mul_(squares)
        sums += [cubes.dot(squares), cubes.dot(cubes)]  # u^5 and u^6
    sums_by_block = torch.stack(sums).view(-1, len(_COEFFICIENTS))
    return sums_by_block.sum(dim=0)
