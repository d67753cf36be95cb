"""torchvision's RetinaNet, v1 and v2, under MMDetection's names. DeepForest's is a v1."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from retina_plugin.modelfile.foreign.makers import Maker
from retina_plugin.modelfile.foreign.shapes import config_from_shapes
from retina_plugin.runtime.images.input import Input

_EPSILON = 1e-5  # Batch norm's default.
_NEGLIGIBLE = 1e-4  # As a share of a variance.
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
    return weights


def is_v2(weights: Mapping[str, Tensor]) -> bool:
    """Whether the head has GroupNorm."""
    return 'bbox_head.cls_convs.0.gn.weight' in weights


def epsilon_matters(weights: Mapping[str, Tensor]) -> bool:
    """Whether these weights may have run with no epsilon, and would then give another result.

    Only v1's frozen norms ever do, and they can't with a variance of 0.
    """
    if is_v2(weights) or 'backbone.bn1.num_batches_tracked' in weights:
        return False
    least = min(float(value.min()) for key, value in weights.items() if 'running_var' in key)
    return 0 < least < _EPSILON / _NEGLIGIBLE


def allow_for_epsilon(weights: dict[str, Tensor]) -> None:
    """Rescale norms that ran with no epsilon, to give the same with one."""
    for key in [key for key in weights if 'running_var' in key]:
        scale = key.replace('running_var', 'weight')
        weights[scale] = (weights[scale] * torch.sqrt(1 + _EPSILON / weights[key].double())).float()


def config_of(weights: Mapping[str, Tensor], maker: Maker) -> dict[str, Any]:
    """The config that gives the detections of the library that made these weights."""
    config = config_from_shapes(weights)
    model, head = config['model'], config['model']['bbox_head']
    model['neck']['relu_before_extra_convs'] = True
    head['anchor_generator']['type'] = 'TorchvisionAnchors'
    if is_v2(weights):
        head.update(reg_decoded_bbox=True, loss_bbox=dict(type='GIoULoss'))
    model['test_cfg'].update(min_bbox_size=-1, max_per_img=300)
    if forest := maker.forest:
        test_cfg = model['test_cfg']
        test_cfg['score_thr'] = min(test_cfg['score_thr'], forest.score_thresh)
        test_cfg['nms'].update(iou_threshold=forest.nms_thresh, class_agnostic=True)
        config['model_input'] = Input(tile=forest.patch_size).given()
    config['test_pipeline'] = [
        dict(type='TorchvisionResize', scale=(1333, 800)) if step['type'] == 'Resize' else step
        for step in config['test_pipeline']
    ]
    return config
