"""`FoldedResNet`: MMDetection's ResNet, with frozen batch norm folded into the convolutions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from mmdet.models.layers import ResLayer
from mmdet.registry import MODELS
from torch import Tensor, nn

from retina_plugin.models.fast.fallback import (
    falls_back,
    hooks_and_overrides,
    is_traced,
    overrides_in_bases,
    record_methods,
)
from retina_plugin.ops.fast.conv_relu import conv_relu
from retina_plugin.ops.fast.folding import FoldedConv, fold
from retina_plugin.ops.fast.paths import takes_gpu_path

_FAST_PATH = 'Folding batch norm'
_STEM_STRIDE = 2

# Folding stands in for these classes' own methods, so it must be able to tell if one is changed.
for _stock_class in (ResLayer, BasicBlock, Bottleneck, nn.Conv2d, nn.BatchNorm2d, nn.ReLU):
    record_methods(_stock_class)


class ConvNorm(NamedTuple):
    """A convolution, and the norm that follows it."""

    conv: Any
    norm: Any


@MODELS.register_module()
@record_methods
class FoldedResNet(ResNet):
    """MMDetection's ResNet, made faster by folding each frozen norm into its convolution.

    Its config keys, state dict and results are `ResNet`'s. The fold is made on every call, a stage
    at a time, so the norms' scales and shifts still train.

    MMEngine's `efficient_conv_bn_eval` folds too, but only in training, and it rewrites `forward`
    in a way that EMA copies get wrong.

    Args:
        fold_bn: Set to False for stock's forward pass.
    """

    def __init__(self, *args: Any, fold_bn: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fold_bn = fold_bn

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The feature maps of the stages in `out_indices`."""
        if not self.fold_bn or self.deep_stem or is_traced():
            return super().forward(x)
        if falls_back(self, _FAST_PATH, overrides_in_bases(self, FoldedResNet, 'forward')):
            return super().forward(x)

        stem = ConvNorm(self.conv1, self.norm1)
        folded = self._fold([stem], x, _STEM_STRIDE)
        x = _run_layer(stem, x, folded)
        x = self.maxpool(self.relu(x))
        outputs = []
        for index, name in enumerate(self.res_layers):
            x = self._run_stage(getattr(self, name), x, self.strides[index])
            if index in self.out_indices:
                outputs.append(x)
        return tuple(outputs)

    def _run_stage(self, stage: Any, x: Tensor, stride: int) -> Tensor:
        if type(stage) is not ResLayer or not all(map(_is_stock_block, stage)):
            return stage(x)
        layers = []
        for block in stage:
            layers += _all_layers(block)
        if not any(map(_is_foldable, layers)):
            return stage(x)
        if falls_back(self, _FAST_PATH, _stage_obstacles(stage)):
            return stage(x)
        folded = self._fold(layers, x, stride)
        for block in stage:
            x = _run_block(block, x, folded)
        return x

    def _fold(self, layers: list[ConvNorm], x: Tensor, stride: int) -> dict[ConvNorm, FoldedConv]:
        """Fold the layers for which folding saves time.

        Args:
            x: The input of the stage or the stem that holds `layers`.
            stride: How many times smaller than `x`, on each side, the layers' output maps are.
        """
        # Folding scales the weights instead of the outputs, so it pays when a channel has fewer
        # weights than outputs. On a GPU it always pays, as each unfolded norm launches kernels.
        outputs_per_channel = x.numel() // (x.shape[1] * stride**2)
        weights_limit = math.inf if takes_gpu_path(x.device) else outputs_per_channel

        chosen: list[ConvNorm] = []
        for layer in layers:
            if not _is_foldable(layer):
                continue
            weights_per_channel = layer.conv.weight.shape[1:].numel()
            if weights_per_channel >= weights_limit:
                continue
            if falls_back(self, _FAST_PATH, hooks_and_overrides(layer.conv, layer.norm)):
                continue
            if chosen and layer.norm.eps != chosen[0].norm.eps:  # `fold` takes only one eps.
                continue
            chosen.append(layer)
        if not chosen:
            return {}
        convs = [layer.conv for layer in chosen]
        norms = [layer.norm for layer in chosen]
        return dict(zip(chosen, fold(convs, norms)))


def _run_layer(layer: ConvNorm, x: Tensor, folded: Mapping[ConvNorm, FoldedConv]) -> Tensor:
    if layer in folded:
        return layer.conv._conv_forward(x, folded[layer].weight, folded[layer].bias)
    return layer.norm(layer.conv(x))


def _run_with_relu(
    layer: ConvNorm,
    x: Tensor,
    folded: Mapping[ConvNorm, FoldedConv],
    shortcut: Tensor | None = None,
) -> Tensor:
    if layer in folded:
        return conv_relu(layer.conv, x, folded[layer].weight, folded[layer].bias, shortcut)
    output = layer.norm(layer.conv(x))
    if shortcut is not None:
        output.add_(shortcut)
    return output.relu_()


def _run_block(block: Any, x: Tensor, folded: Mapping[ConvNorm, FoldedConv]) -> Tensor:
    """What a stock residual block computes."""
    *hidden_layers, last_layer = _residual_layers(block)
    residual = x
    for layer in hidden_layers:
        residual = _run_with_relu(layer, residual, folded)
    shortcut = x
    if block.downsample is not None:
        shortcut = _run_layer(_shortcut_layer(block), x, folded)
    return _run_with_relu(last_layer, residual, folded, shortcut)


def _residual_layers(block: Any) -> list[ConvNorm]:
    layers = [ConvNorm(block.conv1, block.norm1), ConvNorm(block.conv2, block.norm2)]
    if type(block) is Bottleneck:
        layers.append(ConvNorm(block.conv3, block.norm3))
    return layers


def _shortcut_layer(block: Any) -> ConvNorm:
    conv, norm = block.downsample
    return ConvNorm(conv, norm)


def _all_layers(block: Any) -> list[ConvNorm]:
    layers = _residual_layers(block)
    if block.downsample is not None:
        layers.append(_shortcut_layer(block))
    return layers


def _is_stock_block(block: Any) -> bool:
    """Whether `_run_block` computes all that the block does."""
    if type(block) not in (BasicBlock, Bottleneck) or type(block.relu) is not nn.ReLU:
        return False
    if block.with_cp or getattr(block, 'with_plugins', False):
        return False
    # The shortcut must be a conv and a norm. With `avg_down` it also has a pooling layer.
    return block.downsample is None or len(block.downsample) == 2


def _is_foldable(layer: ConvNorm) -> bool:
    """Whether the layer is a plain conv with no bias, and a batch norm with frozen statistics."""
    conv, norm = layer
    if type(conv) is not nn.Conv2d or conv.bias is not None:
        return False
    if type(norm) is not nn.BatchNorm2d:
        return False
    return norm.affine and not norm.training and norm.running_var is not None


def _stage_obstacles(stage: Any) -> Iterator[str]:
    """The hooks and overrides of the modules that a folded stage never calls."""
    yield from hooks_and_overrides(stage)
    for block in stage:
        yield from hooks_and_overrides(block, block.relu)
        if block.downsample is not None:
            yield from hooks_and_overrides(block.downsample)
