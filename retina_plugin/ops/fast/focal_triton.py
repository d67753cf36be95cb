"""The focal loss as one Triton kernel. Import this only where Triton is installed.

The forward launch only reads, and the backward launch recomputes and writes the gradient once,
already scaled. That moves less memory than storing a gradient and rescaling it, and small fp16
gradients are rounded only after the loss scale has lifted them.

Triton gives type annotations its own meaning, so only the kernel's `tl.constexpr` arguments have
one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from retina_plugin.ops.class_targets import ClassTargets, differentiable_gradient
from retina_plugin.ops.focal import SMALLEST_GAP, Focal

BLOCK = 1024
_SMALLEST_GAP = tl.constexpr(SMALLEST_GAP)


@triton.jit
def _anchor_and_class(start, lane, classes, inner):  # type: ignore[no-untyped-def]
    """The anchor and the class of element `start + lane` of (outer, classes, inner) logits.

    In plain form, for i = start + lane:

        place = i % inner
        class = i // inner % classes
        outer_index = i // (inner * classes)
        anchor = outer_index * inner + place

    But i is 64-bit. Dividing the block's start first keeps each lane's divisions 32-bit. A plane
    is the `inner` elements that share an outer index and a class.
    """
    first_plane = start // inner  # The plane in which the block starts.
    offset_in_plane = (start % inner).to(tl.int32) + lane  # It may run into later planes.
    planes_ahead = offset_in_plane // inner
    place = offset_in_plane % inner
    unwrapped_class = (first_plane % classes).to(tl.int32) + planes_ahead  # May exceed `classes`.
    outer_index = first_plane // classes + unwrapped_class // classes
    return outer_index * inner + place, unwrapped_class % classes


@triton.jit
def _background_terms(x, y, QUALITY: tl.constexpr):  # type: ignore[no-untyped-def]
    """For the background branch: p, the cross entropy, log(error), and d log(error) / dx."""
    # The odds of the less likely outcome are at most 1, so the sigmoid and the softplus that are
    # built from them can't overflow.
    low_odds = tl.exp(-tl.abs(x))
    # log(1 + low_odds). Near 0, the series keeps the digits that 1 + low_odds would lose.
    series = low_odds * (1.0 - low_odds * (0.5 - low_odds * (1.0 / 3.0 - low_odds * 0.25)))
    log1p_low_odds = tl.where(low_odds < 0.03, series, tl.log(1.0 + low_odds))
    p = tl.where(x >= 0, 1.0, low_odds) / (1.0 + low_odds)  # sigmoid(x)
    one_minus_p = tl.where(x >= 0, low_odds, 1.0) / (1.0 + low_odds)
    cross_entropy = tl.maximum(x, 0.0) - y * x + log1p_low_odds

    log_error = tl.minimum(x, 0.0) - log1p_low_odds  # log(p)
    log_error_grad = one_minus_p
    if QUALITY:
        is_soft = y > 0
        is_apart = tl.abs(p - y) > _SMALLEST_GAP
        gap = tl.where(is_apart, p - y, _SMALLEST_GAP)
        log_gap_grad = tl.where(is_apart, one_minus_p * p / gap, 0.0)
        log_error = tl.where(is_soft, tl.log(tl.abs(gap)), log_error)
        log_error_grad = tl.where(is_soft, log_gap_grad, log_error_grad)
    return p, cross_entropy, log_error, log_error_grad


@triton.jit
def focal_kernel(  # type: ignore[no-untyped-def]
    logits,
    labels,
    weights,
    scores,
    labelled,
    levels,
    object_alpha,
    background_alpha,
    loss_grad,
    out,
    count,
    classes,
    inner,
    anchors_per_image,
    background,
    gamma,
    cutoff,
    ALPHA_PER_CLASS: tl.constexpr,
    SOFT: tl.constexpr,
    QUALITY: tl.constexpr,
    HAS_UNLABELLED_CLASSES: tl.constexpr,
    LEVELS: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes each block's loss on each level to `out`, or with BACKWARD, the gradient."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    lane = tl.arange(0, BLOCK)
    in_range = start + lane < count
    anchor, class_index = _anchor_and_class(start, lane, classes, inner)

    x = tl.load(logits + start + lane, mask=in_range, other=0.0).to(tl.float32)
    label = tl.load(labels + anchor, mask=in_range, other=-1)
    if SOFT:
        score = tl.load(scores + anchor, mask=in_range, other=0.0)
        y = tl.where(label == class_index, score, background)
    else:
        y = tl.where(label == class_index, 1.0, background)
    is_object = y > cutoff
    if ALPHA_PER_CLASS:  # Move both pointers to the class's own alpha.
        object_alpha += class_index
        background_alpha += class_index
    alpha_t = tl.where(is_object, tl.load(object_alpha), tl.load(background_alpha))

    # Mirroring the object branch turns it into the background branch.
    x = tl.where(is_object, -x, x)
    y = tl.where(is_object, 1.0 - y, y)
    p, cross_entropy, log_error, log_error_grad = _background_terms(x, y, QUALITY)

    weight = tl.load(weights + anchor, mask=in_range, other=0.0)
    factor = tl.exp(gamma * log_error) * alpha_t * weight
    if HAS_UNLABELLED_CLASSES:
        image = anchor // anchors_per_image
        is_labelled = tl.load(labelled + image * classes + class_index, mask=in_range, other=0) != 0
        factor = tl.where(is_labelled | (label != classes), factor, 0.0)

    level = tl.zeros([BLOCK], tl.int32)
    if LEVELS > 1:
        level = tl.load(levels + anchor, mask=in_range, other=0).to(tl.int32)
    if BACKWARD:
        grad = factor * log_error_grad * cross_entropy * gamma + factor * (p - y)
        grad *= tl.load(loss_grad + level)
        grad = tl.where(is_object, -grad, grad)  # Undoes the mirroring.
        tl.store(out + start + lane, grad.to(out.dtype.element_ty), mask=in_range)
    else:
        for summed_level in tl.static_range(LEVELS):
            total = tl.sum(tl.where(level == summed_level, factor * cross_entropy, 0.0))
            tl.store(out + tl.program_id(0) * LEVELS + summed_level, total)


def _empty_output(logits: Tensor, loss_grad: Tensor | None, level_count: int, *_: Any) -> Tensor:
    """An empty tensor for the gradient, or with no `loss_grad`, for the (blocks, levels) losses."""
    if loss_grad is not None:
        return torch.empty_like(logits)
    blocks = triton.cdiv(logits.numel(), BLOCK)
    return logits.new_empty(blocks, level_count, dtype=torch.float32)


# The launch is registered as a torch operator, so that tracers and operation counters see it. An
# operator takes only tensors and numbers, so `_operator_arguments` unpacks the dataclasses for it.
@torch.library.custom_op('retina_plugin::focal_pass', mutates_args=())
def _launch(
    logits: Tensor,
    loss_grad: Tensor | None,
    level_count: int,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    labelled: Tensor | None,
    levels: Tensor | None,
    object_alpha: Tensor,
    background_alpha: Tensor,
    background: float,
    gamma: float,
    cutoff: float,
    quality: bool,
) -> Tensor:
    out = _empty_output(logits, loss_grad, level_count)
    blocks = triton.cdiv(logits.numel(), BLOCK)
    images = 1 if labelled is None else len(labelled)
    unused = weights  # A pointer that the kernel never reads still needs a tensor.
    with torch.cuda.device_of(logits):
        focal_kernel[(blocks,)](
            logits=logits,
            labels=labels,
            weights=weights,
            scores=unused if scores is None else scores,
            labelled=unused if labelled is None else labelled,
            levels=unused if levels is None else levels,
            object_alpha=object_alpha,
            background_alpha=background_alpha,
            loss_grad=unused if loss_grad is None else loss_grad,
            out=out,
            count=logits.numel(),
            classes=logits.shape[1],
            inner=logits.shape[2],
            anchors_per_image=labels.numel() // images,
            background=background,
            gamma=gamma,
            cutoff=cutoff,
            ALPHA_PER_CLASS=len(object_alpha) > 1,
            SOFT=scores is not None,
            QUALITY=quality,
            HAS_UNLABELLED_CLASSES=labelled is not None,
            LEVELS=level_count,
            BACKWARD=loss_grad is not None,
            BLOCK=BLOCK,
        )
    return out


_launch.register_fake(_empty_output)


def _operator_arguments(targets: ClassTargets, focal: Focal) -> dict[str, Any]:
    targets = targets.rearranged(Tensor.contiguous)
    weights = targets.weights.float()
    object_alpha, background_alpha = focal.alphas(weights)
    return dict(
        level_count=1 if targets.levels is None else targets.levels.num_levels,
        labels=targets.labels,
        weights=weights,
        scores=None if targets.scores is None else targets.scores.float(),
        labelled=None if targets.labelled is None else targets.labelled.contiguous(),
        levels=None if targets.levels is None else targets.levels.of_anchor,
        object_alpha=object_alpha,
        background_alpha=background_alpha,
        background=float(targets.background),
        gamma=float(focal.gamma),
        cutoff=float(focal.cutoff),
        quality=bool(focal.quality),
    )


class _KernelSum(torch.autograd.Function):
    """Gives the (levels,) summed losses."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.targets = targets
        ctx.focal = focal
        ctx.arguments = _operator_arguments(targets, focal)
        return _launch(logits, None, **ctx.arguments).sum(dim=0)

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, None, None]:
        (logits,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # With create_graph=True, for a second derivative.
            grad = differentiable_gradient(logits, ctx.targets, ctx.focal, loss_grad)
        else:
            grad = _launch(logits, loss_grad.float().contiguous(), **ctx.arguments)
        return grad, None, None


def kernel_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """`reference_sum` with no host sync, for float32, float16 and bfloat16 logits."""
    totals = _KernelSum.apply(logits.contiguous(), targets, focal)
    return totals.view(()) if targets.levels is None else totals
