"""A config for an MMDetection checkpoint. Its own is a program, which is parsed and never run."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import Config
from torch import Tensor

from retina_plugin.config.lookup import inner_datasets
from retina_plugin.modelfile.foreign.shapes import config_from_shapes, standard_config
from retina_plugin.modelfile.stored_config import plain

_MAX_TEXT = 1_000_000  # Characters. A config has about 10,000.
_CAFFE_PIXELS = dict(mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], bgr_to_rgb=False)


def config_of(
    checkpoint: Mapping[str, Any], weights: Mapping[str, Tensor], place: str
) -> tuple[dict[str, Any], bool]:
    """The config, and whether the file itself gave what the weights' shapes don't show."""
    meta = checkpoint.get('meta') or {}
    text = str(meta.get('cfg') or meta.get('config') or '')[:_MAX_TEXT]
    written = _literals(text)
    given = plain(written.get('model') or {})
    is_stated = 'anchor_generator' in given.get('bbox_head', {})  # MMDetection 2.0 and later.
    config = standard_config() if is_stated else config_from_shapes(weights)
    model = config['model']
    if is_stated:
        config['model'] = model = _on_our_parts(given, model)
    elif 'caffe' in Path(place).name or re.search(r'style=.caffe', text):
        model['backbone']['style'] = 'caffe'
        model['data_preprocessor'].update(_CAFFE_PIXELS)
    # MMDetection 2 normalised and resized in a pipeline of another kind.
    if norm := written.get('img_norm_cfg'):
        pixels = dict(mean=norm['mean'], std=norm['std'], bgr_to_rgb=norm.get('to_rgb', True))
        model['data_preprocessor'].update(pixels)
    if scale := re.search(r'(?s)\btest_pipeline = .{,500}?img_scale=\((\d+), (\d+)\)', text):
        [resize] = (step for step in config['test_pipeline'] if step['type'] == 'Resize')
        resize['scale'] = int(scale[1]), int(scale[2])
    if loader := written.get('test_dataloader'):
        config['test_pipeline'] = plain(inner_datasets(loader['dataset'])[0]['pipeline'])
    return config, is_stated


def _on_our_parts(given: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """The same network and detections. A stock head becomes ours, which trains as ours do."""
    head = given['bbox_head']
    if (given.get('type'), head.get('type')) != ('RetinaNet', 'RetinaHead'):
        return {key: ours[key] for key in ('data_preprocessor', 'train_cfg', 'test_cfg')} | given
    head |= {key: ours['bbox_head'][key] for key in ('type', 'loss_cls')}
    if given['backbone']['type'] == 'ResNet':
        given['backbone']['type'] = ours['backbone']['type']
    return ours | given | {key: ours[key] for key in ('type', 'train_cfg')}


def _literals(text: str) -> Config:
    """Those of a config's settings that we need, where they are spelt out as plain values."""
    found = Config()
    # Early files hold a config and its bases one after another, each under its path.
    text = re.sub(r'(?m)^\S+\.py$', '', text)
    with suppress(MemoryError, RecursionError, SyntaxError, ValueError):
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign([ast.Name('model' | 'img_norm_cfg' | 'test_dataloader' as name)]):
                    with suppress(TypeError, ValueError):
                        value = ast.literal_eval(_DictCalls().visit(statement.value))
                        found.merge_from_dict({name: dict(value)})
    return found


class _DictCalls(ast.NodeTransformer):
    """Turns `dict(a=1)` into `{'a': 1}`. Other calls stay, and `literal_eval` refuses them."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Name('dict'), [], keywords) if all(each.arg for each in keywords):
                keys: list[Any] = [ast.Constant(each.arg) for each in keywords]
                return ast.Dict(keys, [each.value for each in keywords])
        return node
