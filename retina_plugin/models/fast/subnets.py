"""Whether the head's two subnets are the plain stacks that `ops` has faster ways to run."""

from collections.abc import Iterator, Sequence
from typing import Any

from mmcv.cnn import ConvModule
from torch import nn

from retina_plugin.models.fast.fallback import hooks, overrides, remembered, watchers
from retina_plugin.models.targets.protocol import Head

_PLAIN = tuple(map(remembered, (ConvModule, nn.Conv2d, nn.ReLU)))


def class_convs(head: Head) -> list[nn.Conv2d] | None:
    """The class subnet's convs, if it is only 3 x 3 convs with ReLUs between them."""
    return _convs([*head.cls_convs], head.retina_cls)


def box_convs(head: Head) -> list[nn.Conv2d] | None:
    """The same for the box subnet."""
    return _convs([*head.reg_convs], head.retina_reg)


def subnet_watchers(head: Any) -> Iterator[str]:
    """Whatever expects the head and each of its layers to be called on each level, in words."""
    yield from overrides(head, 'forward_single')
    layers = *head.cls_convs, *head.reg_convs, head.retina_cls, head.retina_reg
    yield from watchers(head)
    for module in (module for layer in layers for module in layer.modules()):
        # A subnet with any other kind of layer is run in the usual way.
        yield from watchers(module) if type(module) in _PLAIN else hooks(module)


def _convs(layers: Sequence[Any], last: nn.Module) -> list[nn.Conv2d] | None:
    if not all(map(_is_conv_and_relu, layers)):
        return None
    convs: list[Any] = [*(layer.conv for layer in layers), last]
    return convs if all(map(_is_3_by_3, convs)) else None


def _is_conv_and_relu(layer: Any) -> bool:
    return (
        type(layer) is ConvModule
        and layer.order == ('conv', 'norm', 'act')
        and not (layer.with_norm or layer.with_explicit_padding)
        and layer.with_activation
        and type(layer.activate) is nn.ReLU
    )


def _is_3_by_3(conv: Any) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.groups, conv.padding_mode) == ((3, 3), 1, 'zeros')
        and conv.stride == conv.padding == conv.dilation == (1, 1)
    )
