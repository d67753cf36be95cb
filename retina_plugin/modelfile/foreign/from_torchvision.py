"""torchvision's RetinaNet, v1 and v2, under MMDetection's names. DeepForest's is a v1."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from retina_plugin.modelfile.foreign.shapes import config_from_shapes

_EPSILON = 1e-5  # Batch norm's default.
_CLASS_WEIGHT = 'head.classification_head.cls_logits.weight'
# Applied in turn. Before torchvision 0.13 a conv was not wrapped in a block of its own, and the
# published v1 and DeepForest files are that old.
_RENAMES: list[tuple[str, Any]] = [
    (r'^backbone\.body\.', 'backbone.'),
    (r'^backbone\.fpn\.inner_blocks\.(\d+)(\.0)?\.', r'neck.lateral_convs.\1.conv.'),
    (r'^backbone\.fpn\.layer_blocks\.(\d+)(\.0)?\.', r'neck.fpn_convs.\1.conv.'),
    (r'^backbone\.fpn\.extra_blocks\.p([67])', lambda m: f'neck.fpn_convs.{int(m[1]) - 3}.conv'),
    (r'^head\.classification_head\.cls_logits', 'bbox_head.retina_cls'),
    (r'^head\.regression_head\.bbox_reg', 'bbox_head.retina_reg'),
    (r'^head\.classification_head\.conv', 'bbox_head.cls_convs'),
    (r'^head\.regression_head\.conv', 'bbox_head.reg_convs'),
    (r'_convs\.(\d+)\.(?=weight|bias)', lambda m: f'_convs.{int(m[1]) // 2}.conv.'),
    (r'_convs\.(\d+)\.0\.', r'_convs.\1.conv.'),
    (r'_convs\.(\d+)\.1\.', r'_convs.\1.gn.'),
]


def renamed_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """The weights of a state dict or a checkpoint, or nothing if it isn't torchvision's."""
    state = checkpoint.get('state_dict', checkpoint.get('model', checkpoint))
    keys = [key for key in state if isinstance(key, str)] if isinstance(state, Mapping) else []
    # Lightning, DDP and torch.compile each put a name in front.
    prefixes = [key.removesuffix(_CLASS_WEIGHT) for key in keys if key.endswith(_CLASS_WEIGHT)]
    weights = {}
    for key in keys if prefixes else ():
        if key.startswith((f'{prefixes[0]}backbone.', f'{prefixes[0]}head.')):
            name = key.removeprefix(prefixes[0])
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            weights[name] = state[key]
    if not is_v2(weights) and 'backbone.bn1.num_batches_tracked' not in weights:
        _allow_for_epsilon(weights)
    return weights


def is_v2(weights: Mapping[str, Tensor]) -> bool:
    """Whether the head has GroupNorm."""
    return 'bbox_head.cls_convs.0.gn.weight' in weights


def _allow_for_epsilon(weights: dict[str, Tensor]) -> None:
    """Rescale v1's frozen norms, which ran with no epsilon, to give the same with one."""
    variances = {key: value.double() for key, value in weights.items() if 'running_var' in key}
    if all(value.min() > 0 for value in variances.values()):  # Else it can't have run with none.
        for key, variance in variances.items():
            scale = key.replace('running_var', 'weight')
            weights[scale] = (weights[scale] * torch.sqrt(1 + _EPSILON / variance)).float()


def class_names(checkpoint: Mapping[str, Any]) -> list[str]:
    """The names in a DeepForest checkpoint. torchvision's own files have none."""
    labels = checkpoint.get('label_dict')
    names = {at: str(name) for name, at in labels.items()} if isinstance(labels, dict) else {}
    return [names[at] for at in range(len(names))] if set(names) == set(range(len(names))) else []


def config_of(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The config that gives torchvision's detections, at its default settings."""
    config = config_from_shapes(weights)
    model, head = config['model'], config['model']['bbox_head']
    model['neck']['relu_before_extra_convs'] = True
    head['anchor_generator']['type'] = 'TorchvisionAnchors'
    if is_v2(weights):
        head.update(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss'))
    model['test_cfg'].update(min_bbox_size=-1, max_per_img=300)
    config['test_pipeline'] = [
        dict(type='TorchvisionResize', scale=(1333, 800)) if step['type'] == 'Resize' else step
        for step in config['test_pipeline']
    ]
    return config
