"""The one-pass focal loss for CPUs.

Nearly every anchor is background, where the target is one constant. Their loss and its gradient
are computed together, in blocks that stay in cache. The few object anchors go to the reference.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.focal import Focal, dense_targets, focal_loss

BLOCK_PER_THREAD = 1 << 16
_UNSATURATED = 2.0  # Below this logit, 1 - p still has all its digits.


def _blocks(outer: int, classes: int, inner: int) -> Iterator[tuple[slice, slice]]:
    """Cut (outer, classes, inner) along its first two axes into contiguous pieces."""
    size = BLOCK_PER_THREAD * torch.get_num_threads()
    class_step = min(classes, max(1, size // inner))
    outer_step = max(1, size // (classes * inner))
    for row in range(0, outer, outer_step):
        for first in range(0, classes, class_step):
            yield slice(row, row + outer_step), slice(first, first + class_step)


def _background_block(
    x: Tensor, weight: Tensor, target: float, gamma: float, grad: Tensor | None
) -> Tensor:
    """Sum of weight * p^gamma * cross entropy. Its derivative is written to `grad`."""
    p = x.sigmoid()
    if x.amax() < _UNSATURATED:  # Nearly always, and it saves an exponential.
        cross_entropy = p.neg().log1p_().neg_()
    else:
        cross_entropy = F.softplus(x, threshold=40)
    focus = p * p if gamma == 2 else (x - cross_entropy).mul_(gamma).exp_()
    focus.mul_(weight)
    if target:
        cross_entropy.sub_(x, alpha=target)
    total = torch.dot(focus.view(-1), cross_entropy.view(-1))
    if grad is not None:
        # d/dx = weight * p^gamma * (gamma * (1 - p) * cross entropy + p - target)
        cross_entropy.addcmul_(cross_entropy, p, value=-1)
        if target:
            p.sub_(target)
        torch.add(p.mul_(focus), cross_entropy.mul_(focus), alpha=gamma, out=grad)
    return total


class _BackgroundPass(torch.autograd.Function):
    """Gives the background anchors' summed loss, and the object anchors' rows of logits.

    Taking the rows here lets their gradient go into the same buffer. Indexing outside would make
    autograd fill and add a second tensor of the logits' size.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        weights: Tensor,
        labelled: Tensor | None,
        outer: Tensor,
        inner: Tensor,
        target: float,
        focal: Focal,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]:
        balance = focal.balance(logits)[1]
        per_class = len(balance) > 1
        weights = (weights if per_class else weights * balance)[:, None].to(balance.dtype)
        # Kept wide, so that small gradients survive until a loss scaler has multiplied them.
        grad = torch.empty(logits.shape, dtype=balance.dtype) if needs_grad else None
        totals = []
        for rows, classes in _blocks(*logits.shape):
            weight = weights[rows] * balance[classes, None] if per_class else weights[rows]
            if labelled is not None:
                images = torch.arange(*rows.indices(len(logits))) // (len(logits) // len(labelled))
                weight = weight * labelled[images, classes, None]
            x = widen(logits[rows, classes])
            out = None if grad is None else grad[rows, classes]
            totals.append(_background_block(x, weight, target, focal.gamma, out))
        ctx.save_for_backward(grad, outer, inner)
        return torch.stack(totals).sum(), logits[outer, :, inner]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor, row_grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, outer, inner = ctx.saved_tensors
        retained = torch._C._autograd._get_current_graph_task_keep_graph()
        grad = grad * scale if retained else grad.mul_(scale)
        grad[outer, :, inner] = row_grad.to(grad.dtype)
        return grad, None, None, None, None, None, None, None


def blockwise_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
) -> Tensor:
    """`focal_loss_sum` with no temporary of the logits' size but their gradient."""
    classes = logits.shape[1]
    is_object = labels != classes
    where = is_object.nonzero(as_tuple=True)
    needs_grad = logits.requires_grad and torch.is_grad_enabled()
    plain = weights * ~is_object
    with torch.autocast('cpu', enabled=False):
        total, rows = _BackgroundPass.apply(
            logits.contiguous(), plain, labelled, *where, background, focal, needs_grad
        )
    targets = dense_targets(
        labels[where], classes, None if scores is None else scores[where], background
    )
    return total + (focal_loss(rows, targets, focal) * weights[where][:, None]).sum()
