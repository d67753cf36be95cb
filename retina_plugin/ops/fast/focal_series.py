"""The focal loss with no gradient on a CPU, as validation asks for it.

Nearly every anchor is background that scores low in all classes. With gamma = 2 and the odds
u = exp(logit), its loss is a short power series, which takes one exponential and no logarithm:

    p^2 * -log(1 - p) = u^3 - 5/2 u^4 + 13/3 u^5 - 77/12 u^6 + ...

Every other anchor goes the usual way.
"""

import math

import torch
from torch import Tensor

from retina_plugin.ops.class_targets import ClassTargets
from retina_plugin.ops.fast.focal_blocks import blocks_of, blockwise_sum
from retina_plugin.ops.focal import Focal

_HIGHEST_LOGIT = -3.0
# The last stands for the later terms too. Up to that logit, the error is under 5 in a million.
_COEFFICIENTS = (1, -5 / 2, 13 / 3, -6.04)
_WORTHWHILE = 1 << 18  # Logits.


def suits_series(logits: Tensor, targets: ClassTargets, focal: Focal) -> bool:
    """Whether `series_sum` takes these, and gains by it."""
    needs_grad = logits.requires_grad and torch.is_grad_enabled()
    is_large = logits.dtype == torch.float32 and logits.numel() >= _WORTHWHILE
    is_papers = focal.gamma == 2 and (focal.alpha is None or len(focal.alpha) == 1)
    is_plain = not targets.background and targets.labelled is None
    return is_large and is_papers and is_plain and not needs_grad


def series_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """What `blockwise_sum` gives, for its (outer, classes, inner) logits."""
    classes = logits.shape[1]
    is_background = (targets.labels == classes) & (targets.weights == 1)
    is_easy = is_background & (logits.amax(dim=1) <= _HIGHEST_LOGIT)
    with torch.autocast('cpu', enabled=False):
        power_sums = _power_sums(logits, is_easy)
    _, alpha = focal.balance(logits)
    total = alpha[0] * (power_sums * power_sums.new_tensor(_COEFFICIENTS)).sum()

    outer, inner = (~is_easy).nonzero(as_tuple=True)
    if not len(outer):
        return total
    others = targets.rearranged(lambda values: values[outer, inner, None])
    return total + blockwise_sum(logits[outer, :, inner, None], others, focal)


def _power_sums(logits: Tensor, counted: Tensor) -> Tensor:
    """The sums of u^3, u^4, u^5 and u^6 over the (outer, inner) anchors that are `counted`."""
    shifts = torch.where(counted, 0.0, -math.inf)[:, None]  # Which makes the others' odds 0.
    sums = []
    for rows, classes in blocks_of(*logits.shape):
        exponents = torch.add(shifts[rows], logits[rows, classes], alpha=math.log2(math.e))
        odds = exponents.exp2_().flatten()
        squares = odds * odds
        sums += [squares.dot(odds), squares.dot(squares)]
        cubes = odds.mul_(squares)
        sums += [cubes.dot(squares), cubes.dot(cubes)]
    return torch.stack(sums).view(-1, len(_COEFFICIENTS)).sum(dim=0)
