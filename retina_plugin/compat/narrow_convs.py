"""Fault: oneDNN corrupts memory in the backward pass of a narrow, strided 1 x 1 convolution.

It happens on a CPU, in channels-last, when the input has fewer channels than a vector register
holds. Picking the input's cells first gives the same result by another route.
"""

import torch
from torch import Tensor, nn

_VECTOR = 16  # Floats in an AVX-512 register.


class _PickingConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and torch.is_grad_enabled()):
            return super().forward(x)
        down, across = self.stride
        return torch.conv2d(x[..., ::down, ::across], self.weight, self.bias, groups=self.groups)


def make_safe(model: nn.Module) -> None:
    """Change how those convolutions of `model` are computed. Its state dict stays the same."""
    for conv in model.modules():
        if (
            type(conv) is nn.Conv2d
            and (conv.kernel_size, conv.padding) == ((1, 1), (0, 0))
            and conv.stride != (1, 1)
            and conv.in_channels // conv.groups < _VECTOR
        ):
            conv.__class__ = _PickingConv2d
