"""`FoldedResNet`: MMDetection's ResNet, with frozen batch norm folded into the convs."""

from typing import Any

import torch
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from mmdet.registry import MODELS
from mmengine.model.efficient_conv_bn_eval import efficient_conv_bn_eval_forward
from torch import Tensor, nn


def _conv_norm(conv: nn.Module, norm: nn.Module, x: Tensor) -> Tensor:
    if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d and not norm.training:
        # Folding rescales the weights in place of the output, so it pays when they are smaller.
        cells = x.numel() // (conv.in_channels * conv.stride[0] * conv.stride[1])
        if norm.running_var is not None and cells * conv.out_channels > conv.weight.numel():
            return efficient_conv_bn_eval_forward(norm, conv, x)
    return norm(conv(x))


def _block(block: Any, x: Tensor) -> Tensor:
    shortcut = block.downsample
    if (
        type(block) not in (BasicBlock, Bottleneck)
        or block.with_cp
        or getattr(block, 'with_plugins', False)
        or (shortcut is not None and len(shortcut) != 2)
    ):
        return block(x)
    out = _conv_norm(block.conv1, block.norm1, x).relu_()
    out = _conv_norm(block.conv2, block.norm2, out)
    if type(block) is Bottleneck:
        out = _conv_norm(block.conv3, block.norm3, out.relu_())
    return out.add_(x if shortcut is None else _conv_norm(shortcut[0], shortcut[1], x)).relu_()


@MODELS.register_module()
class FoldedResNet(ResNet):
    """A ResNet with stock's keys, state dict and results, and one pass fewer for each frozen norm.

    The fold is made on every call, so the norms' scales and shifts still train. MMEngine's own
    switch for this rewrites `forward`, which EMA copies get wrong, and acts only in training.

    Args:
        fold_bn: Set to False for stock's forward pass.
    """

    def __init__(self, *args: Any, fold_bn: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fold_bn = fold_bn

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The feature maps of the stages in `out_indices`."""
        if not self.fold_bn or self.deep_stem or self._is_watched():
            return super().forward(x)
        x = self.maxpool(_conv_norm(self.conv1, self.norm1, x).relu_())
        outputs = []
        for index, name in enumerate(self.res_layers):
            for block in getattr(self, name):
                x = _block(block, x)
            if index in self.out_indices:
                outputs.append(x)
        return tuple(outputs)

    def _is_watched(self) -> bool:
        """Whether a compiler, tracer or hook expects each layer to be called."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return True
        return any(
            layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
            for child in self.children()
            for layer in child.modules()
        )
