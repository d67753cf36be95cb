"""The focal loss as one Triton kernel. Import this only where Triton is installed.

The forward launch only reads, and the backward launch recomputes and writes the gradient once,
already scaled. That moves less memory than storing a gradient and rescaling it, and small fp16
gradients are rounded only after the loss scale has lifted them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from retina_plugin.ops.focal import SMALLEST_GAP, Focal, Levels

BLOCK = 1024
_SMALLEST_GAP = tl.constexpr(SMALLEST_GAP)


@triton.jit
def focal_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    logits,
    labels,
    weights,
    scores,
    labelled,
    levels,
    object_balance,
    background_balance,
    scale,
    out,
    count,
    classes,
    inner,
    per_image,
    background,
    gamma,
    cutoff,
    PER_CLASS: tl.constexpr,
    SOFT: tl.constexpr,
    QUALITY: tl.constexpr,
    PARTIAL: tl.constexpr,
    LEVELS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes each block's loss on each level to `out`, or with BACKWARD, the gradient."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lane = tl.arange(0, BLOCK)
    live = start + lane < count

    # Offsets are 64-bit. Dividing the block's start first keeps each lane's divisions 32-bit.
    row = start // inner
    along = (start % inner).to(tl.int32) + lane
    channel = (row % classes).to(tl.int32) + along // inner
    label = channel % classes
    anchor = (row // classes + channel // classes) * inner + along % inner

    x = tl.load(logits + start + lane, mask=live, other=0.0).to(tl.float32)
    own_label = tl.load(labels + anchor, mask=live, other=-1)
    at_label = own_label == label
    if SOFT:
        y = tl.where(at_label, tl.load(scores + anchor, mask=live, other=0.0), background)
    else:
        y = tl.where(at_label, 1.0, background)
    is_object = y > cutoff
    if PER_CLASS:
        alpha = tl.where(
            is_object, tl.load(object_balance + label), tl.load(background_balance + label)
        )
    else:
        alpha = tl.where(is_object, tl.load(object_balance), tl.load(background_balance))

    # Mirroring the object branch (x -> -x, y -> 1 - y) turns it into the background branch.
    z = tl.where(is_object, -x, x)
    y = tl.where(is_object, 1.0 - y, y)
    small = tl.exp(-tl.abs(z))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    log1p = tl.where(small < 0.03, series, tl.log(1.0 + small))
    cross_entropy = tl.maximum(z, 0.0) - y * z + log1p
    p = tl.where(z >= 0, 1.0, small) / (1.0 + small)
    log_miss = tl.minimum(z, 0.0) - log1p
    slope = tl.where(z >= 0, small, 1.0) / (1.0 + small)  # Of log_miss, against z.
    if QUALITY:
        apart = tl.abs(p - y) > _SMALLEST_GAP
        gap = tl.where(apart, p - y, _SMALLEST_GAP)
        log_miss = tl.where(is_object, tl.log(tl.abs(gap)), log_miss)
        slope = tl.where(is_object, tl.where(apart, slope * p / gap, 0.0), slope)
    focus = tl.exp(gamma * log_miss) * alpha * tl.load(weights + anchor, mask=live, other=0.0)
    if PARTIAL:
        known = tl.load(labelled + anchor // per_image * classes + label, mask=live, other=0)
        focus = tl.where((known != 0) | (own_label != classes), focus, 0.0)

    level = tl.zeros([BLOCK], tl.int32)
    if LEVELS > 1:
        level = tl.load(levels + anchor, mask=live, other=0).to(tl.int32)
    if BACKWARD:
        grad = (focus * slope * cross_entropy * gamma + focus * (p - y)) * tl.load(scale + level)
        grad = tl.where(is_object, -grad, grad)
        tl.store(out + start + lane, grad.to(out.dtype.element_ty), mask=live)
    else:
        for each in tl.static_range(LEVELS):
            total = tl.sum(tl.where(level == each, focus * cross_entropy, 0.0))
            tl.store(out + tl.program_id(0) * LEVELS + each, total)


def _output(logits: Tensor, scale: Tensor | None, level_count: int, *_: Any) -> Tensor:
    if scale is not None:
        return torch.empty_like(logits)
    return logits.new_empty(triton.cdiv(logits.numel(), BLOCK), level_count, dtype=torch.float32)


# As an operator, the launch is seen by whatever traces or counts a step.
@torch.library.custom_op('retina_plugin::focal_pass', mutates_args=())
def _launch(
    logits: Tensor,
    scale: Tensor | None,
    level_count: int,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    labelled: Tensor | None,
    levels: Tensor | None,
    object_balance: Tensor,
    background_balance: Tensor,
    background: float,
    gamma: float,
    cutoff: float,
    quality: bool,
) -> Tensor:
    out = _output(logits, scale, level_count)
    # An unused pointer still needs a tensor.
    optional = [weights if each is None else each for each in (scores, labelled, levels)]
    with torch.cuda.device_of(logits):
        focal_kernel[(triton.cdiv(logits.numel(), BLOCK),)](
            logits,
            labels,
            weights,
            *optional,
            object_balance,
            background_balance,
            weights if scale is None else scale,
            out,
            logits.numel(),
            *logits.shape[1:],
            1 if labelled is None else labels.numel() // len(labelled),
            background,
            gamma,
            cutoff,
            PER_CLASS=len(object_balance) > 1,
            SOFT=scores is not None,
            QUALITY=quality,
            PARTIAL=labelled is not None,
            LEVELS=level_count,
            BACKWARD=scale is not None,
            BLOCK=BLOCK,
        )
    return out


_launch.register_fake(_output)


class _KernelSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, given: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.given = given
        return _launch(logits, None, *given).sum(dim=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return _launch(*ctx.saved_tensors, scale.float().contiguous(), *ctx.given), None


def kernel_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
    levels: Levels | None = None,
) -> Tensor:
    """`focal_loss_sum` with no host sync, for float32, float16 and bfloat16 logits."""
    weights, scores = weights.float(), None if scores is None else scores.float()
    tensors = labels, weights, scores, labelled, None if levels is None else levels.of_anchor
    given = (
        1 if levels is None else levels.number,
        *(None if each is None else each.contiguous() for each in tensors),
        *focal.balance(weights),
        *map(float, (background, focal.gamma, focal.cutoff)),
        bool(focal.quality),
    )
    totals = _KernelSum.apply(logits.contiguous(), given)
    return totals.view(()) if levels is None else totals
