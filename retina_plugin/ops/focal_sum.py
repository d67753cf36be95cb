"""The summed focal loss from labels, on logits in whatever layout they have."""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from retina_plugin.ops.focal import Focal, dense_targets, focal_loss
from retina_plugin.ops.focal_blocks import blockwise_sum


@cache
def has_kernel(device: torch.device) -> bool:
    """Whether the Triton kernel runs on `device`, and gives the reference's loss and gradient."""
    if device.type != 'cuda' or importlib.util.find_spec('triton') is None:
        return False
    try:
        from retina_plugin.ops.focal_triton import kernel_sum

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
        outcomes = []
        functions: list[Callable[..., Tensor]] = [implementation, reference_sum]
        for function, x in zip(functions, (logits.to(device), logits.double())):
            loss = function(x.requires_grad_(), *(t.to(x.device) for t in given), 0.0, Focal())
            outcomes.append([loss.detach(), *torch.autograd.grad(loss, x)])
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
) -> Tensor:
    """`focal_loss_sum` by way of dense targets."""
    targets = dense_targets(labels, logits.shape[1], scores, background)
    loss = focal_loss(logits.transpose(1, 2), targets, focal) * weights[..., None]
    if labelled is not None:
        of_row = labelled.repeat_interleave(len(logits) // len(labelled), dim=0)
        loss = loss * (of_row[:, None] | (labels != logits.shape[1])[..., None])
    return loss.sum()


def focal_loss_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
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
    """
    implementation = reference_sum
    # Both fast versions put the constant target on the background branch, and differentiate
    # only with respect to the logits.
    if background <= focal.cutoff and not weights.requires_grad and logits.numel():
        if logits.device.type == 'cpu':
            implementation = blockwise_sum
        elif has_kernel(logits.device) and logits.dtype != torch.float64:
            from retina_plugin.ops.focal_triton import kernel_sum

            implementation = kernel_sum
    return implementation(logits, labels, weights, scores, background, focal, labelled)


def focal_loss_map_sum(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    scores: Tensor | None,
    background: float,
    focal: Focal,
    labelled: Tensor | None = None,
) -> Tensor:
    """`focal_loss_sum` on a (B, anchors * classes, H, W) map, contiguous or channels-last.

    `labels`, `weights` and `scores` are (B, H * W * anchors), in MMDetection's anchor order.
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
    return focal_loss_sum(logits, labels, weights, scores, background, focal, labelled)
