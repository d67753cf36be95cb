"""A convolution, its bias, a shortcut and a ReLU, in one of cuDNN's kernels.

PyTorch makes a pass over the output for each of the last three. On a fast card in float16, those
passes take longer than the convolution.
"""

from typing import Any

import torch
from torch import Tensor, nn

_CHANNEL_STEP = 8  # Tensor cores take channels in groups of this many.


def is_fusable(x: Tensor) -> bool:
    """Whether convolutions on `x` run in float16 on an NVIDIA card, in the channels-last layout."""
    if not x.is_cuda or torch.version.hip or not torch.backends.cudnn.enabled:
        return False
    # PyTorch does not ask cuDNN for a deterministic kernel when it fuses.
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return False
    if not torch.is_autocast_enabled('cuda') or torch.get_autocast_dtype('cuda') != torch.float16:
        return False
    return x.is_contiguous(memory_format=torch.channels_last)


def conv_relu(
    conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None = None
) -> Tensor:
    """relu(conv(x) + shortcut), with this weight and bias in place of the convolution's own."""
    if is_fusable(x) and _has_fused_kernel(conv):
        if shortcut is not None:
            shortcut = shortcut.half()
        return _ConvRelu.apply(conv, x.half(), weight.half(), bias.half(), shortcut)
    output = conv._conv_forward(x, weight, bias)
    if shortcut is not None:
        output.add_(shortcut)
    return output.relu_()


def _has_fused_kernel(conv: nn.Conv2d) -> bool:
    if conv.in_channels % _CHANNEL_STEP or conv.out_channels % _CHANNEL_STEP:
        return False
    return conv.groups == 1 and conv.padding_mode == 'zeros' and not isinstance(conv.padding, str)


class _ConvRelu(torch.autograd.Function):
    """PyTorch has the fused kernels for inference, and no gradient for them."""

    @staticmethod
    def forward(
        ctx: Any, conv: Any, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None
    ) -> Tensor:
        geometry: tuple[Any, Any, Any] = (conv.stride, conv.padding, conv.dilation)
        if shortcut is None:
            output = torch.cudnn_convolution_relu(x, weight, bias, *geometry, 1)
        else:
            output = torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, bias, *geometry, 1)
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        _, *needs_grad, shortcut_needs_grad = ctx.needs_input_grad
        grad_sum = torch.ops.aten.threshold_backward(grad_output, output, 0)  # Through the ReLU.
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad_sum,
            x,
            weight,
            [len(weight)],
            *ctx.geometry,
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=needs_grad,
        )
        return None, grad_x, grad_weight, grad_bias, grad_sum if shortcut_needs_grad else None
