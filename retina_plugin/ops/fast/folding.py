"""Folding frozen batch norm into the convolutions before it, for many layers at once.

norm(conv(x)) is a convolution whose weights are scaled by gamma / sqrt(variance + eps), and whose
bias is beta - mean * that scale. The layers' weights are laid end to end as rows of one width, each
within one output channel, so the number of operations does not grow with the number of layers.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from retina_plugin.ops.fast.constants import constant


def fold(convs: Sequence[nn.Conv2d], norms: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    """The weight and bias of each pair, in autocast's type where that is on.

    Args:
        convs: With no bias.
        norms: `BatchNorm2d`s that are affine, keep running statistics and share their `eps`.
    """
    weights = [conv.weight for conv in convs]
    names = 'weight', 'bias', 'running_mean', 'running_var'
    vectors = [getattr(norm, name) for name in names for norm in norms]
    device, dtype = weights[0].device.type, weights[0].dtype
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if casts and dtype == torch.float32:
        dtype = torch.get_autocast_dtype(device)
    folded = _Fold.apply(norms[0].eps, dtype, *weights, *vectors)
    return list(zip(folded[: len(convs)], folded[len(convs) :]))


@cache  # Never dropped, since a captured step may read it.
def _channels(shapes: tuple[torch.Size, ...], device: torch.device) -> tuple[Tensor, int]:
    """The output channel of each row, counted through all the layers, and the rows' width."""
    width = math.gcd(*(shape[1:].numel() for shape in shapes))
    with torch.inference_mode(False):
        counts = [shape[0] for shape in shapes]
        layers = torch.arange(sum(counts), device=device).split(counts)
        rows = (shape[1:].numel() // width for shape in shapes)
        return torch.cat([*map(torch.repeat_interleave, layers, rows)]), width


def _is_channels_last(weight: Tensor) -> bool:
    return weight.stride(3) != 1


def _as_rows(tensors: Sequence[Tensor], like: Sequence[Tensor], width: int) -> Tensor:
    pairs = zip(tensors, map(_is_channels_last, like))
    return torch.cat([(t.movedim(1, 3) if last else t).reshape(-1, width) for t, last in pairs])


def _as_weights(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = rows.view(-1).split([weight.numel() for weight in like])
    return [
        piece.view(len(weight), *weight.shape[2:], -1).movedim(3, 1)
        if _is_channels_last(weight)
        else piece.view(weight.shape)
        for piece, weight in zip(pieces, like)
    ]


def _factors(vectors: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every channel's scale, beta, mean and 1 / sqrt(variance + eps)."""
    gamma, beta, mean, variance = torch.cat([*vectors]).view(4, -1)
    precision = (variance + eps).rsqrt()
    return gamma * precision, beta, mean, precision


class _Fold(torch.autograd.Function):
    """Autograd itself would keep a second copy of the weights until the backward pass."""

    @staticmethod
    def forward(ctx: Any, eps: float, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        layers = len(tensors) // 5
        weights = tensors[:layers]
        channel, width = _channels(tuple(weight.shape for weight in weights), weights[0].device)
        scale, beta, mean, _ = factors = _factors(tensors[layers:], eps)
        ctx.save_for_backward(*tensors)
        ctx.kept = eps, factors
        rows = _as_rows(weights, weights, width).mul_(scale.index_select(0, channel)[:, None])
        biases = torch.addcmul(beta, mean, scale, value=-1).to(dtype)
        return *_as_weights(rows.to(dtype), weights), *biases.split([*map(len, weights)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layers, tensors, (eps, factors) = len(grads) // 2, ctx.saved_tensors, ctx.kept
        weights, counts = tensors[:layers], [len(grad) for grad in grads[:layers]]
        if torch.is_grad_enabled():  # For a second derivative.
            factors = _factors(tensors[layers:], eps)
        scale, _, mean, precision = factors
        channel, width = _channels(tuple(weight.shape for weight in weights), scale.device)
        of_rows = _as_rows(grads[:layers], weights, width)
        of_beta = torch.cat(grads[layers:]).to(scale.dtype)
        along = (of_rows * _as_rows(weights, weights, width)).sum(dim=1)
        through_bias = torch.addcmul(constant((0.0,), mean), of_beta, mean, value=-1)
        of_gamma = through_bias.index_add(0, channel, along.to(through_bias.dtype)) * precision
        of_weights = _as_weights(of_rows * scale.index_select(0, channel)[:, None], weights)
        of_vectors = *of_gamma.split(counts), *of_beta.split(counts), *[None] * (2 * layers)
        return None, None, *of_weights, *of_vectors
