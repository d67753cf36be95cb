"""Fault: on a CPU, oneDNN gets the backward pass of two small strided convolutions wrong.

In channels-last, a 1 x 1 kernel corrupts memory if its input has fewer channels than a vector
register holds. In bfloat16, a larger kernel gives garbage if its input is one cell across, as the
top of the pyramid is for a small image. Each gets its result by another route here.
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


class _WideningConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and torch.is_autocast_enabled('cpu') and min(x.shape[2:]) == 1):
            return super().forward(x)
        with torch.autocast('cpu', enabled=False):
            return super().forward(x.float()).to(x.dtype)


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
    for conv in getattr(model, 'neck', nn.Module()).modules():
        if type(conv) is nn.Conv2d and conv.stride != (1, 1):
            conv.__class__ = _WideningConv2d
