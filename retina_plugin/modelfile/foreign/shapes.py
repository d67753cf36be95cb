"""Working out a RetinaNet's config from the shapes of its weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from retina_plugin.config.catalog import load_config
from retina_plugin.modelfile.file import portable_config

CLASS_LAYER = ('bbox_head.retina_cls.weight', 'bbox_head.retina_cls.bias')


def anchor_count(weights: Mapping[str, Tensor]) -> int:
    """How many anchors a cell has."""
    return len(weights['bbox_head.retina_reg.weight']) // 4


def output_count(weights: Mapping[str, Tensor]) -> int:
    """How many scores an anchor has."""
    return len(weights[CLASS_LAYER[0]]) // anchor_count(weights)


def standard_config() -> dict[str, Any]:
    """MMDetection's RetinaNet-50 on our parts, as a model file stores it."""
    return portable_config(load_config('retinanet_r50_fpn_focal'))


def config_from_shapes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The standard config with these weights' depth and widths.

    Raises:
        KeyError: They are not those of a ResNet, an FPN and a RetinaNet head.
    """

    def count(prefix: str, suffix: str) -> int:
        return sum(key.startswith(prefix) and key.endswith(suffix) for key in weights)

    config = standard_config()
    backbone, neck, head = (config['model'][part] for part in ('backbone', 'neck', 'bbox_head'))
    is_bottleneck = 'backbone.layer1.0.conv3.weight' in weights
    convs, expansion = (3, 4) if is_bottleneck else (2, 1)
    widths = [len(weights[f'backbone.layer{n}.0.conv{convs}.weight']) for n in (1, 2, 3, 4)]
    backbone.update(
        depth=convs * count('backbone.layer', '.conv1.weight') + 2,
        stem_channels=len(weights['backbone.conv1.weight']),
        base_channels=widths[0] // expansion,
    )
    inner, per_group = weights['backbone.layer1.0.conv2.weight'].shape[:2]
    if inner != backbone['base_channels']:
        backbone.update(type='ResNeXt', groups=inner // per_group, base_width=per_group)
    width, p6_input = weights['neck.fpn_convs.3.conv.weight'].shape[:2]
    source = 'on_output' if p6_input == width else 'on_input'
    neck.update(in_channels=widths, out_channels=width, add_extra_convs=source)
    head.update(
        num_classes=output_count(weights),
        in_channels=width,
        feat_channels=weights[CLASS_LAYER[0]].shape[1],
        stacked_convs=count('bbox_head.cls_convs.', '.conv.weight'),
    )
    if 'bbox_head.cls_convs.0.gn.weight' in weights:
        head['norm_cfg'] = dict(type='GN', num_groups=32)
    return config
