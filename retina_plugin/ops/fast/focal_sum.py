"""The summed focal loss from labels, on logits in whatever layout they have."""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from retina_plugin.ops.fast.focal_blocks import blockwise_sum
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.focal import Focal, Levels, dense_targets, focal_loss


@cache
def has_kernel(device: torch.device) -> bool:
    """Whether the Triton kernel runs on `device`, and gives the reference's loss and gradient."""
    if device.type not in ('cuda', 'meta') or importlib.util.find_spec('triton') is None:
        return False
    if device.type == 'meta':  # It stands for a GPU, and computes nothing.
        return True
    try:
        from retina_plugin.ops.fast.focal_triton import kernel_sum

        check_against_reference(kernel_sum, device)
    except Exception as error:  # Or no C compiler, no Python headers, or a card that is too old.
        warnings.warn(f'Triton cannot run here, so plain torch is used: {error}', stacklevel=2)
        return False
    return True


def check_against_reference(implementation: Callable[..., Tensor], device: torch.device) -> None:
    """Raise an ArithmeticError if, on a small input, it is not the CPU's float64 reference."""
    draw = torch.Generator().manual_seed(0)  # Its own, so that the run's random stream is kept.
    with torch.inference_mode(False), torch.enable_grad():
        logits = 4 * torch.randn(4, 7, 131, generator=draw) - 2
        labels = torch.randint(21, (4, 131), generator=draw).clamp(max=7)
        given = labels, *torch.rand(2, 4, 131, generator=draw)
        of_anchor = torch.randint(5, (4, 131), generator=draw, dtype=torch.int8)
        outcomes = []
        functions: list[Callable[..., Tensor]] = [implementation, reference_sum]
        for function, x in zip(functions, (logits.to(device), logits.double())):
            moved, levels = [t.to(x.device) for t in given], Levels(of_anchor.to(x.device), 5)
            loss = function(x.requires_grad_(), *moved, 0.0, Focal(), None, levels)
            slopes = torch.arange(1, 6).to(loss)
            outcomes.append([loss.detach(), *torch.autograd.grad(loss, x, slopes)])
    for name, found, wanted in zip(('loss', 'gradient'), *outcomes):
        if not torch.allclose(found.cpu().double(), wanted, rtol=1e-3, atol=1e-5):
            raise ArithmeticError(f"the kernel's {name} is wrong on {device}")


def reference_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
    levels: Levels | None = None,
) -> Tensor:
    """`focal_loss_sum` by way of dense targets."""
    targets = dense_targets(labels, logits.shape[1], scores, background)
    loss = focal_loss(logits.transpose(1, 2), targets, focal) * weights[..., None]
    if labelled is not None:
        of_row = labelled.repeat_interleave(len(logits) // len(labelled), dim=0)
        loss = loss * (of_row[:, None] | (labels != logits.shape[1])[..., None])
    return loss.sum() if levels is None else levels.totals(loss.sum(dim=2))


def focal_loss_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
    levels: Levels | None = None,
) -> Tensor:
    """The weighted loss, summed over anchors and classes, as a float32 scalar.

    Args:
        logits: (outer, classes, inner). Rows of classes have inner = 1, and an NCHW map has
            inner = H * W, so neither is copied.
        labels: (outer, inner) classes, with `classes` for an anchor that holds no object.
        weights: (outer, inner). An ignored anchor has 0.
        scores: (outer, inner) targets at the labels, or None for 1.
        background: The target of every other element.
        labelled: (images, classes) bool, where the images share the outer axis equally. A class
            that an image does not label adds no loss there, except on anchors with an object.
        levels: With (outer, inner) of these, it gives a sum for each level.
    """
    given = logits, labels, weights, scores, background, focal, labelled
    # Both fast versions put the constant target on the background branch, and differentiate
    # only with respect to the logits.
    if background <= focal.cutoff and not weights.requires_grad and logits.numel():
        if levels is None and not takes_gpu_path(logits.device):
            return blockwise_sum(*given)
        if has_kernel(logits.device) and logits.dtype != torch.float64:
            from retina_plugin.ops.fast.focal_triton import kernel_sum

            return kernel_sum(*given, levels)
    return reference_sum(*given, levels)


def focal_loss_map_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
    levels: Levels | None = None,
) -> Tensor:
    """`focal_loss_sum` on a (B, anchors * classes, H, W) map, contiguous or channels-last.

    `labels`, `weights` and `scores` are (B, H * W * anchors), in MMDetection's anchor order.
    `levels` is for one image.
    """
    batch, channels, height, width = logits.shape
    cells = height * width
    anchors = labels.shape[1] // cells
    channels_last = logits.is_contiguous(memory_format=torch.channels_last)

    def lay_out(values: Tensor) -> Tensor:
        if channels_last:
            return values.reshape(-1, 1)
        return values.reshape(batch, cells, anchors).transpose(1, 2).reshape(-1, cells)

    if channels_last:
        logits = logits.permute(0, 2, 3, 1).reshape(-1, channels // anchors, 1)
    else:
        logits = logits.reshape(-1, channels // anchors, cells)
    scores = None if scores is None else lay_out(scores)
    labels, weights = lay_out(labels), lay_out(weights)
    if levels is not None:
        levels = levels._replace(of_anchor=lay_out(levels.of_anchor.expand(batch, -1)))
    return focal_loss_sum(logits, labels, weights, scores, background, focal, labelled, levels)
