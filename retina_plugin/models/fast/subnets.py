"""Faster ways to run the head's two subnets, for when they are plain stacks of convs and ReLUs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from mmcv.cnn import ConvModule
from torch import Tensor, nn

from retina_plugin.models.fast.fallback import hooks, hooks_and_overrides, overrides, record_methods
from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.fast.canvas import Canvas
from retina_plugin.ops.fast.conv_relu import conv_relu, is_fusable
from retina_plugin.ops.fast.sparse_tower import sparse_tower

_PLAIN_LAYERS = (ConvModule, nn.Conv2d, nn.ReLU)
for _layer_type in _PLAIN_LAYERS:
    record_methods(_layer_type)

# Below this many multiply-adds in the subnets, launching kernels takes longer than running them.
# It is about 4 images of 800 x 1344. On an H100, packing gains at 4 and loses at 8.
_SMALL_BATCH_MULTIPLY_ADDS = 6e11


def is_small_batch(head: Head, maps: Sequence[Tensor]) -> bool:
    """Whether launching kernels for these (B, C, H, W) maps takes longer than the arithmetic."""
    cells = sum(level.numel() // level.shape[1] for level in maps)
    weights = sum(parameter.numel() for parameter in head.parameters())
    return cells * weights <= _SMALL_BATCH_MULTIPLY_ADDS


def packed_outputs(
    head: Head, x: Sequence[Tensor], canvas: Canvas
) -> tuple[list[Tensor], list[Tensor]]:
    """The logits and the deltas, each as a list of one map that holds all levels."""
    packed = canvas.pack(x)
    logits = canvas.run(plain_class_convs(head), packed)
    deltas = canvas.run(plain_box_convs(head), packed)
    return [logits], [deltas]


def can_fuse(head: Any, x: Sequence[Tensor]) -> bool:
    """Whether `fused_outputs` can stand in for the subnets on these maps."""
    if not is_fusable(x[0]) or not are_plain(head):
        return False
    return all(layer.conv.bias is not None for layer in chain(head.cls_convs, head.reg_convs))


def fused_outputs(head: Head, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The logits and the deltas of each level in float16, by a kernel for each conv and ReLU."""
    return _run_fused(plain_class_convs(head), x), _run_fused(plain_box_convs(head), x)


def _run_fused(convs: Sequence[Any], levels: Sequence[Tensor]) -> list[Tensor]:
    *hidden_convs, last_conv = convs
    for conv in hidden_convs:
        weight = conv.weight.half()  # Once for all levels.
        bias = conv.bias.half()
        levels = [conv_relu(conv, level, weight, bias) for level in levels]
    return [last_conv(level) for level in levels]


def sparse_deltas(head: Head, x: Sequence[Tensor], grid: Grid, needed: Tensor) -> list[Tensor]:
    """The box subnet's output on each level. It is right only for the (B, N) `needed` anchors."""
    needed_cells = []
    for level, (height, width) in zip(needed.split(grid.counts, dim=1), grid.sizes):
        by_cell = level.view(len(level), height, width, -1)  # (B, H, W, A)
        needed_cells.append(by_cell.any(dim=3))
    return sparse_tower(plain_box_convs(head), x, needed_cells)


def are_plain(head: Head) -> bool:
    """Whether both subnets have only 3 x 3 convs and ReLUs."""
    return bool(plain_class_convs(head) and plain_box_convs(head))


def plain_class_convs(head: Head) -> list[nn.Conv2d]:
    """The class subnet's convs, if it has only 3 x 3 convs and ReLUs. Otherwise an empty list."""
    return _plain_convs(head.cls_convs, head.retina_cls)


def plain_box_convs(head: Head) -> list[nn.Conv2d]:
    """The box subnet's convs, if it has only 3 x 3 convs and ReLUs. Otherwise an empty list."""
    return _plain_convs(head.reg_convs, head.retina_reg)


def subnet_obstacles(head: Any) -> Iterator[str]:
    """The reasons why the head and each of its layers must be called on each level."""
    yield from overrides(head, 'forward_single')
    yield from hooks_and_overrides(head)
    last_layers = [head.retina_cls, head.retina_reg]
    for layer in chain(head.cls_convs, head.reg_convs, last_layers):
        for module in layer.modules():
            if type(module) in _PLAIN_LAYERS:
                yield from hooks_and_overrides(module)
            else:
                # A subnet with any other kind of layer is run by calling its layers, so an
                # override of their `forward` is not skipped.
                yield from hooks(module)


def _plain_convs(hidden_layers: nn.ModuleList, last_layer: nn.Module) -> list[nn.Conv2d]:
    if not all(_is_conv_and_relu(layer) for layer in hidden_layers):
        return []
    convs: list[Any] = [layer.conv for layer in hidden_layers]
    convs.append(last_layer)
    return convs if all(_is_3_by_3(conv) for conv in convs) else []


def _is_conv_and_relu(layer: Any) -> bool:
    return (
        type(layer) is ConvModule
        and layer.order == ('conv', 'norm', 'act')
        and not layer.with_norm
        and not layer.with_explicit_padding
        and layer.with_activation
        and type(layer.activate) is nn.ReLU
    )


def _is_3_by_3(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.kernel_size == (3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and conv.groups == 1
        and conv.padding_mode == 'zeros'
    )
