"""`FoldedResNet`: MMDetection's ResNet, with frozen batch norm folded into the convs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from mmdet.models.backbones.resnet import BasicBlock, Bottleneck, ResNet
from mmdet.models.layers import ResLayer
from mmdet.registry import MODELS
from torch import Tensor, nn

from retina_plugin.models.fast.fallback import (
    is_traced,
    overrides_behind,
    remembered,
    steps_aside,
    watchers,
)
from retina_plugin.ops.fast.folding import fold
from retina_plugin.ops.fast.paths import takes_gpu_path

Pair = tuple[Any, Any]  # A conv, and the norm that follows it.
Run = Callable[[Pair, Tensor], Tensor]

_PATH = 'Folding batch norm'
for _plain in (ResLayer, BasicBlock, Bottleneck, nn.Conv2d, nn.BatchNorm2d, nn.ReLU):
    remembered(_plain)


def _pairs(block: Any) -> list[Pair]:
    """A block's layers in order, and then its shortcut's."""
    pairs = [(block.conv1, block.norm1), (block.conv2, block.norm2)]
    if type(block) is Bottleneck:
        pairs.append((block.conv3, block.norm3))
    return pairs if block.downsample is None else [*pairs, tuple(block.downsample)]


def _is_plain(block: Any) -> bool:
    return (
        type(block) in (BasicBlock, Bottleneck)
        and type(block.relu) is nn.ReLU
        and not (block.with_cp or getattr(block, 'with_plugins', False))
        and (block.downsample is None or len(block.downsample) == 2)
    )


def _is_foldable(conv: Any, norm: Any) -> bool:
    plain = type(conv) is nn.Conv2d and conv.bias is None and type(norm) is nn.BatchNorm2d
    return plain and not norm.training and norm.affine and norm.running_var is not None


def _block(block: Any, x: Tensor, run: Run) -> Tensor:
    pairs = _pairs(block)
    shortcut = None if block.downsample is None else pairs.pop()
    out = x
    for pair in pairs[:-1]:
        out = run(pair, out).relu_()
    return run(pairs[-1], out).add_(x if shortcut is None else run(shortcut, x)).relu_()


@MODELS.register_module()
@remembered
class FoldedResNet(ResNet):
    """A ResNet with stock's keys, state dict and results, and one pass fewer for each frozen norm.

    The fold is made on every call, a stage at a time, so the norms' scales and shifts still train.
    MMEngine's own switch for this rewrites `forward`, which EMA copies get wrong, and acts only in
    training.

    Args:
        fold_bn: Set to False for stock's forward pass.
    """

    def __init__(self, *args: Any, fold_bn: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fold_bn = fold_bn

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """The feature maps of the stages in `out_indices`."""
        folds = self.fold_bn and not self.deep_stem and not is_traced()
        if not folds or steps_aside(self, _PATH, overrides_behind(self, FoldedResNet, 'forward')):
            return super().forward(x)
        stem = self.conv1, self.norm1
        x = self.maxpool(self.relu(self._folded([stem], x, 2)(stem, x)))
        outputs = []
        for index, name in enumerate(self.res_layers):
            x = self._stage(getattr(self, name), x, self.strides[index])
            if index in self.out_indices:
                outputs.append(x)
        return tuple(outputs)

    def _stage(self, stage: Any, x: Tensor, stride: int) -> Tensor:
        if type(stage) is not ResLayer or not all(map(_is_plain, stage)):
            return stage(x)
        pairs = [pair for block in stage for pair in _pairs(block)]
        if not any(_is_foldable(*pair) for pair in pairs):
            return stage(x)
        if steps_aside(self, _PATH, _stage_watchers(stage)):
            return stage(x)
        run = self._folded(pairs, x, stride)
        for block in stage:
            x = _block(block, x, run)
        return x

    def _folded(self, pairs: list[Pair], x: Tensor, stride: int) -> Run:
        """What runs any of these pairs, on maps of the size of `x` at that stride."""
        # Folding rescales the weights in place of the output, so it pays when they are smaller.
        # On a GPU, each layer that is left out would cost operations of its own.
        cells = math.inf if takes_gpu_path(x.device) else x.numel() // (x.shape[1] * stride**2)
        chosen = [
            (conv, norm)
            for conv, norm in pairs
            if _is_foldable(conv, norm)
            and conv.weight.shape[1:].numel() < cells
            and not steps_aside(self, _PATH, watchers(conv, norm))
        ]
        chosen = [(conv, norm) for conv, norm in chosen if norm.eps == chosen[0][1].eps]
        folded = dict(zip(chosen, fold(*zip(*chosen)))) if chosen else {}

        def run(pair: Pair, x: Tensor) -> Tensor:
            conv, norm = pair
            return conv._conv_forward(x, *folded[pair]) if pair in folded else norm(conv(x))

        return run


def _stage_watchers(stage: Any) -> Iterator[str]:
    yield from watchers(stage)
    for block in stage:
        yield from watchers(block, block.relu)
        if block.downsample is not None:
            yield from watchers(block.downsample)
