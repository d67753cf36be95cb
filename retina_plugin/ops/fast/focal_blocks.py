"""The one-pass focal loss for CPUs.

Nearly every anchor is background, where the target is one constant. The background's loss and
gradient are computed together, in blocks that stay in cache. The few object anchors go through the
readable `focal_loss`. Logits are (outer, classes, inner), as `reference_sum` explains.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from retina_plugin.ops.class_targets import ClassTargets, differentiable_gradient
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.focal import SMALLEST_GAP, Focal, focal_loss

BLOCK_PER_THREAD = 1 << 16  # The logits in a block, for each of torch's threads.
_HIGHEST_PRECISE_LOGIT = 2.0  # Below this logit, 1 - p still has all its digits.


def blockwise_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """What `reference_sum` gives. The only tensor of the logits' size it makes is the gradient."""
    classes = logits.shape[1]
    is_object = targets.labels != classes
    object_index = is_object.nonzero(as_tuple=True)
    without_objects = replace(targets, weights=targets.weights * ~is_object)
    needs_grad = logits.requires_grad and torch.is_grad_enabled()
    with torch.autocast('cpu', enabled=False):
        background_loss, object_logits = _BackgroundPass.apply(
            logits.contiguous(), without_objects, focal, object_index, needs_grad
        )

    objects = targets.rearranged(lambda values: values[object_index])
    object_loss = focal_loss(object_logits, objects.dense(classes), focal)
    return background_loss + (object_loss * objects.weights[:, None]).sum()


class _BackgroundPass(torch.autograd.Function):
    """Gives the background anchors' summed loss, and the object anchors' rows of logits.

    Taking the rows here lets their gradient go into the same buffer. Indexing outside would make
    autograd fill and add a second tensor of the logits' size.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: ClassTargets,
        focal: Focal,
        object_index: tuple[Tensor, Tensor],
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        _, alpha = focal.alphas(logits)  # The background's weight, 1 - the setting `alpha`.
        # In float32 or wider, so that small gradients survive until a loss scaler multiplies them.
        grad = torch.empty(logits.shape, dtype=alpha.dtype) if needs_grad else None
        totals = []
        for block, weight in _weighted_blocks(logits.shape, targets, alpha):
            x = widen(logits[block])
            block_grad = None if grad is None else grad[block]
            totals.append(_block_loss(x, weight, targets.background, focal, block_grad))

        ctx.save_for_backward(logits, grad)
        ctx.targets = targets
        ctx.focal = focal
        ctx.object_index = object_index
        outer, inner = object_index
        return torch.stack(totals).sum(), logits[outer, :, inner]

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor, object_grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, grad = ctx.saved_tensors
        if torch.is_grad_enabled():  # With create_graph=True, for a second derivative.
            grad = differentiable_gradient(logits, ctx.targets, ctx.focal, loss_grad).clone()
        elif torch._C._autograd._get_current_graph_task_keep_graph():  # With retain_graph=True.
            grad = grad * loss_grad
        else:
            grad = grad.mul_(loss_grad)
        outer, inner = ctx.object_index
        grad[outer, :, inner] = object_grad.to(grad.dtype)
        return grad, None, None, None, None


def _weighted_blocks(
    shape: torch.Size, targets: ClassTargets, alpha: Tensor
) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Each block's index into the logits, and what its elements' losses are multiplied by."""
    outer = shape[0]
    alpha_per_class = len(alpha) > 1
    weights = targets.weights if alpha_per_class else targets.weights * alpha
    weights = weights[:, None, :].to(alpha.dtype)  # (outer, 1, inner)
    for rows, classes in blocks_of(shape, BLOCK_PER_THREAD):
        weight = weights[rows]
        if alpha_per_class:
            weight = weight * alpha[None, classes, None]
        if targets.labelled is not None:
            rows_per_image = outer // len(targets.labelled)
            row_indices = torch.arange(rows.start, min(rows.stop, outer))
            images = row_indices // rows_per_image
            weight = weight * targets.labelled[images, classes, None]
        yield (rows, classes), weight


def blocks_of(shape: torch.Size, logits_per_thread: int) -> Iterator[tuple[slice, slice]]:
    """Cut an (outer, classes, inner) shape along its first two axes into contiguous pieces."""
    outer, classes, inner = shape
    size = logits_per_thread * torch.get_num_threads()
    class_step = min(classes, max(1, size // inner))
    outer_step = max(1, size // (classes * inner))
    for row in range(0, outer, outer_step):
        for first_class in range(0, classes, class_step):
            yield slice(row, row + outer_step), slice(first_class, first_class + class_step)


def _block_loss(x: Tensor, weight: Tensor, y: float, focal: Focal, grad: Tensor | None) -> Tensor:
    """The sum of weight * error^gamma * cross entropy, for logits x and one target y.

    Its gradient is written to `grad`. With factor = weight * error^gamma, that is

        factor * (p - y) + gamma * factor * cross entropy * d log(error) / dx

    The arithmetic is done in place, so that a block stays in cache.
    """
    gamma = float(focal.gamma)
    p = x.sigmoid()
    softplus = _softplus(x, p)
    error_is_gap = focal.quality and y > 0  # The error is then |p - y|, and otherwise p.
    if error_is_gap:
        error = (p - y).abs_().clamp_(min=SMALLEST_GAP)
        factor = error.pow_(gamma)
    elif gamma == 2:
        factor = p * p
    else:
        log_p = x - softplus
        factor = log_p.mul_(gamma).exp_()
    factor.mul_(weight)
    cross_entropy = softplus
    if y != 0:
        cross_entropy.sub_(x, alpha=y)  # -= y * x. This `alpha` is torch's multiplier, not ours.
    total = torch.dot(factor.view(-1), cross_entropy.view(-1))
    if grad is None:
        return total

    # The focusing term is cross entropy * d log(error) / dx. For an error of p, that derivative is
    # 1 - p.
    focusing_term = _times_one_minus_(cross_entropy, p)
    gap = p if y == 0 else p - y
    if error_is_gap:
        # For an error of |p - y|, the derivative has the further factor p / (p - y).
        focusing_term.mul_(p).div_(gap)
        focusing_term.masked_fill_(gap.abs() < SMALLEST_GAP, 0)  # There the error is clamped.
    cross_entropy_term = gap.mul_(factor)
    focusing_term.mul_(factor)
    # grad = cross_entropy_term + gamma * focusing_term
    torch.add(cross_entropy_term, focusing_term, alpha=gamma, out=grad)
    return total


def _times_one_minus_(values: Tensor, p: Tensor) -> Tensor:
    """values * (1 - p), written over `values`. As values - values * p, it needs no temporary."""
    return values.addcmul_(values, p, value=-1)


def _softplus(x: Tensor, p: Tensor) -> Tensor:
    """-log(1 - p) for p = sigmoid(x), which is the cross entropy at a target of 0."""
    if x.amax() < _HIGHEST_PRECISE_LOGIT:  # Nearly always true. Reusing p saves an exponential.
        return p.neg().log1p_().neg_()
    return F.softplus(x, threshold=40)
