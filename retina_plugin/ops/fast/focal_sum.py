"""The summed focal loss from labels, by the fastest way that the device and the settings allow."""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from retina_plugin.errors import may_be_out_of_memory
from retina_plugin.ops.class_targets import ClassTargets, reference_sum
from retina_plugin.ops.fast.focal_blocks import blockwise_sum
from retina_plugin.ops.fast.focal_series import series_sum, suits_series
from retina_plugin.ops.fast.paths import takes_gpu_path
from retina_plugin.ops.focal import Focal
from retina_plugin.ops.layout import Levels, as_rows

SummedLoss = Callable[[Tensor, ClassTargets, Focal], Tensor]


def focal_loss_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """What `reference_sum` gives, for its (outer, classes, inner) logits."""
    if _needs_reference(logits, targets, focal):
        return reference_sum(logits, targets, focal)
    if targets.levels is None and not takes_gpu_path(logits.device):
        summed = series_sum if suits_series(logits, targets, focal) else blockwise_sum
        return summed(logits, targets, focal)
    if has_kernel(logits.device) and logits.dtype != torch.float64:
        from retina_plugin.ops.fast.focal_triton import kernel_sum

        return kernel_sum(logits, targets, focal)
    return reference_sum(logits, targets, focal)


def focal_loss_map_sum(logits: Tensor, targets: ClassTargets, focal: Focal) -> Tensor:
    """`focal_loss_sum` on a convolution's output, with no copy in either memory layout.

    Args:
        logits: (B, anchors * classes, H, W), contiguous or channels-last.
        targets: For (B, H * W * anchors) anchors, in MMDetection's order.
    """
    batch_size, channels, height, width = logits.shape
    cells = height * width
    anchors = targets.labels.shape[1] // cells
    classes = channels // anchors

    def as_column(values: Tensor) -> Tensor:
        """(B, cells * anchors) to (B * cells * anchors, 1)."""
        return values.reshape(-1, 1)

    def as_planes(values: Tensor) -> Tensor:
        """(B, cells * anchors) to (B * anchors, cells)."""
        by_cell = values.reshape(batch_size, cells, anchors)
        return by_cell.transpose(1, 2).reshape(-1, cells)

    if logits.is_contiguous(memory_format=torch.channels_last):
        rows = as_rows(logits, classes).unsqueeze(2)  # (B * cells * anchors, classes, 1)
        return focal_loss_sum(rows, targets.rearranged(as_column), focal)
    planes = logits.reshape(-1, classes, cells)  # (B * anchors, classes, cells)
    return focal_loss_sum(planes, targets.rearranged(as_planes), focal)


def _needs_reference(logits: Tensor, targets: ClassTargets, focal: Focal) -> bool:
    """The fast versions give a gradient to nothing but the logits, and need plain autograd."""
    learns_scores = targets.scores is not None and targets.scores.requires_grad
    return (
        logits.numel() == 0
        # The CPU version assumes that the background's target is at or below the cutoff.
        or targets.background > focal.cutoff
        or focal.may_be_learned
        or targets.weights.requires_grad
        or learns_scores
        or torch._C._are_functorch_transforms_active()
    )


@cache
def has_kernel(device: torch.device) -> bool:
    """Whether the Triton kernel runs on `device`, and gives the reference's loss and gradient.

    For a CUDA device, it warns once if not.
    """
    has_triton = importlib.util.find_spec('triton') is not None
    if device.type == 'meta':  # The meta device stands in for a GPU when operations are counted.
        return has_triton
    if device.type != 'cuda':
        return False
    if not has_triton:
        _warn_of_plain_torch('Triton is not installed (on Windows: pip install triton-windows)')
        return False
    try:
        from retina_plugin.ops.fast.focal_triton import kernel_sum

        check_against_reference(kernel_sum, device)
    except Exception as error:
        # Running out of memory, as in the search for a batch size, says nothing about Triton.
        # Raise, so that `@cache` does not keep False.
        if may_be_out_of_memory(error):
            raise
        # A wrong result, no C compiler, no Python headers, or a card that is too old.
        _warn_of_plain_torch(f'Triton cannot run here: {error}')
        return False
    return True


def _warn_of_plain_torch(cause: str) -> None:
    warnings.warn(
        f'For the focal loss, plain torch is used, which takes more time and memory. {cause}',
        stacklevel=1,
    )


def check_against_reference(summed_loss: SummedLoss, device: torch.device) -> None:
    """Raise an ArithmeticError if `summed_loss` differs from the CPU's float64 reference."""
    found = _trial(summed_loss, device, torch.float32)
    expected = _trial(reference_sum, torch.device('cpu'), torch.float64)
    for name in ('loss', 'gradient'):
        if not torch.allclose(found[name].cpu().double(), expected[name], rtol=1e-3, atol=1e-5):
            raise ArithmeticError(f"the kernel's {name} is wrong on {device}")


def _trial(summed_loss: SummedLoss, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The loss and the gradient on one fixed input, with soft targets and several levels."""
    # A generator of its own leaves the training run's random numbers as they are.
    generator = torch.Generator().manual_seed(0)
    outer, classes, inner = 4, 7, 131
    level_count = 5
    with torch.inference_mode(False), torch.enable_grad():
        logits = 4 * torch.randn(outer, classes, inner, generator=generator) - 2
        logits = logits.to(device, dtype).requires_grad_()
        labels = torch.randint(3 * classes, (outer, inner), generator=generator)
        labels = labels.clamp(max=classes)  # Two thirds of the anchors become background.
        weights, scores = torch.rand(2, outer, inner, generator=generator)
        levels = torch.randint(level_count, (outer, inner), generator=generator, dtype=torch.int8)
        targets = ClassTargets(labels, weights, scores, levels=Levels(levels, level_count))

        targets = targets.rearranged(lambda values: values.to(device))
        # With `quality`, soft targets take the kernel's |y - p| branch and targets of 0 its plain
        # one, so a single compilation checks both.
        loss = summed_loss(logits, targets, Focal(quality=True))
        level_weights = torch.arange(1, level_count + 1).to(loss)
        (gradient,) = torch.autograd.grad(loss, logits, level_weights)
    return {'loss': loss.detach(), 'gradient': gradient}
