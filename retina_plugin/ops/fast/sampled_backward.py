"""A stack of convs whose backward pass looks at a sample of the cells.

Focal loss leaves nearly all cells with next to no gradient. Cells are drawn in proportion to the
size of theirs, and scaled up by the chance of being drawn, so the result is right on average.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from retina_plugin.ops.fast.sparse_tower import sparse_tower


def sampled_tower(
    convs: Sequence[nn.Conv2d], features: Sequence[Tensor], cells: int
) -> list[Tensor]:
    """The exact output of `sparse_tower`'s stack on each level.

    Args:
        cells: How many of an image's cells the backward pass draws, at most and on average.
    """
    weights = [each for conv in convs for each in conv.parameters()]
    return list(_Sampled.apply(convs, cells, len(features), *features, *weights))


class _Sampled(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type='cpu')
    def forward(
        ctx: Any, convs: Any, cells: int, levels: int, *given: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.convs, ctx.cells, ctx.weights = convs, cells, given[levels:]
        ctx.save_for_backward(*given[:levels])
        maps = given[:levels]
        for conv in convs[:-1]:
            maps = tuple(conv(level).relu_() for level in maps)
        return tuple(map(convs[-1], maps))

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type='cpu')
    def backward(ctx: Any, *grads: Tensor) -> Any:  # type: ignore[override]
        sizes = [torch.linalg.vector_norm(grad, dim=1, dtype=torch.float32) for grad in grads]
        total = torch.stack([size.sum() for size in sizes]).sum().clamp(min=1e-30)
        chances = [(size / total * (ctx.cells * len(size))).clamp(max=1) for size in sizes]
        # A gradient that is not finite is drawn, so that the training loop gets to see it.
        drawn = [~(torch.rand_like(chance) >= chance) for chance in chances]
        scales = (torch.where(mask, 1 / chance, 0) for mask, chance in zip(drawn, chances))
        slopes = [grad * scale[:, None].to(grad.dtype) for grad, scale in zip(grads, scales)]
        features = [level.detach().requires_grad_() for level in ctx.saved_tensors]
        with torch.enable_grad():
            outputs = sparse_tower(ctx.convs, features, drawn)
        inputs = [*features, *ctx.weights]
        found = iter(torch.autograd.grad(outputs, [i for i in inputs if i.requires_grad], slopes))
        return None, None, None, *(next(found) if i.requires_grad else None for i in inputs)
