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

from retina_plugin.ops.focal import SMALLEST_GAP, Focal

BLOCK = 1024
_SMALLEST_GAP = tl.constexpr(SMALLEST_GAP)


@triton.jit
def focal_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    logits,
    labels,
    weights,
    scores,
    labelled,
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
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes each block's summed loss to `out`, or with BACKWARD, each element's gradient."""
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

    if BACKWARD:
        grad = (focus * slope * cross_entropy * gamma + focus * (p - y)) * tl.load(scale)
        grad = tl.where(is_object, -grad, grad)
        tl.store(out + start + lane, grad.to(out.dtype.element_ty), mask=live)
    else:
        tl.store(out + tl.program_id(0), tl.sum(focus * cross_entropy))


def _launch(
    tensors: tuple[Any, ...], background: float, focal: Focal, scale: Tensor | None
) -> Tensor:
    logits, labels, weights, scores, labelled = tensors
    blocks = triton.cdiv(logits.numel(), BLOCK)
    backward = scale is not None
    out = torch.empty_like(logits) if backward else weights.new_empty(blocks)
    balance = focal.balance(weights)
    with torch.cuda.device_of(logits):
        focal_kernel[(blocks,)](
            logits,
            labels,
            weights,
            weights if scores is None else scores,  # An unused pointer still needs a tensor.
            weights if labelled is None else labelled,
            *balance,
            scale if backward else weights,
            out,
            logits.numel(),
            *logits.shape[1:],
            1 if labelled is None else labels.numel() // len(labelled),
            float(background),
            float(focal.gamma),
            float(focal.cutoff),
            PER_CLASS=len(balance[0]) > 1,
            SOFT=scores is not None,
            QUALITY=focal.quality,
            PARTIAL=labelled is not None,
            BACKWARD=backward,
            BLOCK=BLOCK,
        )
    return out


class _KernelSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, background: float, focal: Focal, *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.settings = background, focal
        return _launch(tensors, background, focal, None).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        background, focal = ctx.settings
        grad = _launch(ctx.saved_tensors, background, focal, scale.float())
        return None, None, grad, None, None, None, None


def kernel_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
) -> Tensor:
    """`focal_loss_sum` with no host sync, for float32, float16 and bfloat16 logits."""
    return _KernelSum.apply(
        background,
        focal,
        logits.contiguous(),
        labels.contiguous(),
        weights.float().contiguous(),
        None if scores is None else scores.float().contiguous(),
        None if labelled is None else labelled.contiguous(),
    )
