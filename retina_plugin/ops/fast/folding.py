"""Folding frozen batch norm into the convolutions before it, for many layers at once.

norm(conv(x)) is itself a convolution. For each output channel,

    scale = gamma / sqrt(variance + eps)
    folded weight = weight * scale
    folded bias = beta - mean * scale

All the layers' weights are laid end to end in one matrix, so the number of operations does not grow
with the number of layers. The matrix's width is the greatest common divisor of the layers' numbers
of weights per output channel. So no row straddles two channels, and each row has one scale.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from retina_plugin.ops.fast.constants import constant

_NORM_TENSORS = ('weight', 'bias', 'running_mean', 'running_var')  # Gamma, beta, mean, variance.


class FoldedConv(NamedTuple):
    """The convolution that stands for a convolution and its norm."""

    weight: Tensor
    bias: Tensor


def fold(convs: Sequence[nn.Conv2d], norms: Sequence[Any]) -> list[FoldedConv]:
    """Fold each norm into its convolution. The results are in autocast's type where that is on.

    Args:
        convs: With no bias.
        norms: `BatchNorm2d`s that are affine, keep running statistics and share their `eps`.
    """
    weights = [conv.weight for conv in convs]
    norm_tensors = []
    for name in _NORM_TENSORS:
        norm_tensors += [getattr(norm, name) for norm in norms]
    count = len(convs)
    dtype = _compute_dtype(weights[0])
    outputs = _Fold.apply(count, norms[0].eps, dtype, *weights, *norm_tensors)
    folded_weights = outputs[:count]
    folded_biases = outputs[count:]
    return [FoldedConv(weight, bias) for weight, bias in zip(folded_weights, folded_biases)]


def _compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    is_autocast_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if is_autocast_on and weight.dtype == torch.float32:
        return torch.get_autocast_dtype(device)
    return weight.dtype


class _Norms(NamedTuple):
    """The norms' values, end to end: each has one entry for every output channel of every layer."""

    scale: Tensor
    beta: Tensor
    mean: Tensor
    inverse_std: Tensor


def _join_norms(norm_tensors: Sequence[Tensor], eps: float) -> _Norms:
    """`norm_tensors` holds every layer's gamma, then every beta, every mean and every variance."""
    joined = torch.cat(list(norm_tensors))
    gamma, beta, mean, variance = joined.view(4, -1)
    inverse_std = (variance + eps).rsqrt()
    return _Norms(gamma * inverse_std, beta, mean, inverse_std)


class _Fold(torch.autograd.Function):
    """The fold with a hand-written gradient, as autograd would keep a second copy of the weights.

    It takes `count` weights and then the norms' tensors. It gives `count` folded weights and then
    `count` biases. They are separate arguments, because autograd does not look inside a list.
    """

    @staticmethod
    def forward(
        ctx: Any, count: int, eps: float, dtype: torch.dtype, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        weights = tensors[:count]
        norms = _join_norms(tensors[count:], eps)
        ctx.save_for_backward(*tensors)
        ctx.count = count
        ctx.eps = eps
        ctx.norms = norms

        channels = _channel_of_each_row(weights)
        row_scales = norms.scale.index_select(0, channels)[:, None]
        folded_rows = _to_rows(weights, like=weights).mul_(row_scales)
        folded_weights = _from_rows(folded_rows.to(dtype), like=weights)
        # beta - mean * scale
        all_biases = torch.addcmul(norms.beta, norms.mean, norms.scale, value=-1)
        folded_biases = _split_by_layer(all_biases.to(dtype), weights)
        return tuple(chain(folded_weights, folded_biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        count = ctx.count
        tensors = ctx.saved_tensors
        weights = tensors[:count]
        norms = ctx.norms
        if torch.is_grad_enabled():  # A second derivative needs `norms` with an autograd graph.
            norms = _join_norms(tensors[count:], ctx.eps)
        channels = _channel_of_each_row(weights)
        grad_folded_rows = _to_rows(grads[:count], like=weights)
        grad_beta = torch.cat(grads[count:]).to(norms.scale.dtype)

        # The scale acts through the folded bias, and through each row of the folded weights.
        through_bias = _negated_product(grad_beta, norms.mean)
        weight_rows = _to_rows(weights, like=weights)
        through_rows = (grad_folded_rows * weight_rows).sum(dim=1)
        grad_scale = through_bias.index_add(0, channels, through_rows.to(through_bias.dtype))
        grad_gamma = grad_scale * norms.inverse_std
        grad_rows = grad_folded_rows * norms.scale.index_select(0, channels)[:, None]

        # One gradient for each argument of `forward`, in order.
        input_grads: list[Tensor | None] = [None, None, None]  # count, eps and dtype.
        input_grads += _from_rows(grad_rows, like=weights)
        input_grads += _split_by_layer(grad_gamma, weights)
        input_grads += _split_by_layer(grad_beta, weights)
        input_grads += [None] * (2 * count)  # The means and the variances.
        return tuple(input_grads)


def _split_by_layer(per_channel: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return per_channel.split([len(weight) for weight in weights])


def _row_width(shapes: Sequence[torch.Size]) -> int:
    """The largest number that divides every layer's count of weights for one output channel."""
    weights_per_channel = [shape[1:].numel() for shape in shapes]
    return math.gcd(*weights_per_channel)


def _channel_of_each_row(weights: Sequence[Tensor]) -> Tensor:
    """(rows,) each row's output channel, with the channels counted through all the layers."""
    shapes = tuple(weight.shape for weight in weights)
    return _channels_for_shapes(shapes, weights[0].device)


@cache
def _channels_for_shapes(shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    width = _row_width(shapes)
    by_layer = []
    first_channel = 0
    with torch.inference_mode(False):  # Training can't use a tensor of inference mode.
        for shape in shapes:
            channels = torch.arange(first_channel, first_channel + shape[0], device=device)
            rows_per_channel = shape[1:].numel() // width
            by_layer.append(channels.repeat_interleave(rows_per_channel))
            first_channel += shape[0]
        return torch.cat(by_layer)


def _is_channels_last(weight: Tensor) -> bool:
    return weight.stride(3) != 1


def _to_rows(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
    """The tensors end to end as (rows, width), each in the memory order of its weight in `like`."""
    width = _row_width([weight.shape for weight in like])
    rows = []
    for tensor, weight in zip(tensors, like):
        if _is_channels_last(weight):
            tensor = tensor.movedim(1, 3)  # (outputs, height, width, inputs)
        rows.append(tensor.reshape(-1, width))
    return torch.cat(rows)


def _from_rows(rows: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """The reverse of `_to_rows`: views with the shapes and strides of the weights in `like`."""
    pieces = rows.view(-1).split([weight.numel() for weight in like])
    tensors = []
    for piece, weight in zip(pieces, like):
        outputs, inputs, height, width = weight.shape
        if _is_channels_last(weight):
            tensors.append(piece.view(outputs, height, width, inputs).movedim(3, 1))
        else:
            tensors.append(piece.view(outputs, inputs, height, width))
    return tensors


def _negated_product(first: Tensor, second: Tensor) -> Tensor:
    """-first * second, as 0 - first * second, which is one operation on a GPU and not two."""
    zero = constant((0.0,), second)
    return torch.addcmul(zero, first, second, value=-1)
