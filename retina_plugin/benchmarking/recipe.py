"""`--same-recipe`: one row's detector, inside everything else of the first row's config.

The recipe is not a list of keys. It is all of a config but the detector's neck, heads and their
settings, so a key that nobody thought of is equal too.
"""

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict, DefaultScope

from retina_plugin.benchmarking.costs import loads_masks, untrained
from retina_plugin.config.lookup import dicts_in, type_name, unshared
from retina_plugin.config.overrides import key_paths
from retina_plugin.errors import UserError
from retina_plugin.models.prior import FROM_PRIOR

CLASS_LAYER = '_cls.'  # In the names of the last class layer's weights, in most families.
_SHARED_PARTS = ('backbone', 'data_preprocessor')
_LIMITS = ('max_per_img', 'score_thr')
# Stock hooks that a detector can do without. Any other may be a part of its method.
_RECIPE_HOOKS = """CheckInvalidLossHook EarlyStoppingHook EMAHook EmptyCacheHook NumClassCheckHook
    PipelineSwitchHook SyncBuffersHook SyncNormHook YOLOXModeSwitchHook"""
_PROBE = 256  # Pixels.


def last_stage(model: Any) -> Any:
    """The part of a detector's `test_cfg` that gives its detections."""
    test_cfg = model.get('test_cfg') or {}
    return test_cfg.get('rcnn') or test_cfg


def with_detector(recipe: Config, own: Config) -> Config:
    """A copy of `recipe` with the detector of `own`, both as written.

    Raises:
        UserError: The detector needs something that the recipe lacks.
    """
    hooks = recipe.get('custom_hooks') or []
    for hook in own.get('custom_hooks') or ():
        if hook not in hooks and type_name(hook) not in _RECIPE_HOOKS.split():
            raise _unequal(f"it may need its {type_name(hook)}. Put that in the first row's config")
    if loads_masks(own) and not loads_masks(recipe):
        raise _unequal("it learns from masks, and the first row's pipeline loads none")
    cfg = copy.deepcopy(recipe)
    object.__setattr__(cfg, '_filename', own.filename)
    # A pure-Python config's classes become names, which a config of either kind can hold.
    cfg.model = _with_shared_parts(own.to_dict()['model'], recipe.model)
    if imports := [*dict.fromkeys([*_imports(recipe), *_imports(own)])]:
        cfg.custom_imports = dict(imports=imports)
    return cfg


def held_equal(row: Config, first: Config, backbone: Any, settings: Mapping[str, Any]) -> Config:
    """`first` with the detector of `row`, once each has had its options and `settings` applied.

    Args:
        backbone: The one that the row's neck was written for.

    Raises:
        UserError: The row's `settings` change the recipe, or its detector can't take it.
    """
    cfg = copy.deepcopy(first)
    cfg.model = _with_shared_parts(row.model, first.model)
    cfg.update({key: row[key] for key in ('custom_imports', 'work_dir') if key in row})
    cfg.default_scope = cfg.get('default_scope') or 'mmdet'
    theirs, ours = last_stage(first.model), last_stage(cfg.model)
    for key in (key for key in _LIMITS if key in ours and key in theirs):
        if FROM_PRIOR not in (ours[key], theirs[key]):  # That is a method's own rule.
            ours[key] = theirs[key]
    for path in key_paths(settings):
        place = ['model_input'] if path == ['image_size'] else path
        if _at(row, place) != _at(cfg, place):
            raise _unequal(f"it sets {'.'.join(path)}, which is part of the first row's recipe")
    if backbone != cfg.model.backbone:
        _fit_neck(cfg.model, backbone)
    if _trained_parts(cfg.model) != _trained_parts(first.model):
        raise _unequal('one of them starts from trained weights beyond the backbone')
    if cfg.get('load_from') and _shapes(cfg) != _shapes(first):
        raise _unequal("the first row's load_from holds another network's weights")
    for part in dicts_in(cfg.optim_wrapper):
        if part.get('custom_keys'):
            part['custom_keys'] = for_any_class_layer(part['custom_keys'])
    return cfg


def for_any_class_layer(custom_keys: Mapping[str, Any]) -> dict[str, Any]:
    """An optimiser's rule for `retina_cls` goes for `atss_cls` and `fc_cls` too."""
    return {re.sub(r'^\w+_cls$', CLASS_LAYER, key): rule for key, rule in custom_keys.items()}


def _unequal(why: str) -> UserError:
    return UserError(f"--same-recipe can't make this row equal to the first: {why}.")


def _imports(cfg: Config) -> list[str]:
    names = (cfg.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)


def _with_shared_parts(model: Any, shared: Any) -> ConfigDict:
    if 'backbone' not in model or 'backbone' not in shared:
        raise _unequal('one of them has no model.backbone')
    return unshared({**model, **{key: shared.get(key) for key in _SHARED_PARTS}})


def _at(node: Any, path: list[str]) -> Any:
    for key in path:
        if isinstance(node, list | tuple):
            node = node[int(key)] if key.isdecimal() and int(key) < len(node) else None
        else:
            node = node.get(key) if isinstance(node, Mapping | Config) else None
    return node


def _trained_parts(model: Any) -> list[Any]:
    rest = {key: part for key, part in model.items() if key != 'backbone'}
    return [part for part in dicts_in(rest) if type_name(part) == 'Pretrained']


def _shapes(cfg: Config) -> dict[str, torch.Size]:
    with DefaultScope.overwrite_default_scope('mmdet'):
        return {name: weights.shape for name, weights in untrained(cfg).named_parameters()}


def _widths(backbone: Any) -> dict[int, int]:
    """The channels of each map that a backbone gives, by its stride."""
    with DefaultScope.overwrite_default_scope('mmdet'), torch.no_grad():
        network = MODELS.build(unshared(backbone))
        network.eval()
        maps = network(torch.zeros(1, 3, _PROBE, _PROBE))
    widths = {2 ** round(math.log2(_PROBE / level.shape[-1])): level.shape[1] for level in maps}
    if len(widths) < len(maps):
        raise _unequal(f'{type_name(backbone)} gives several maps of one stride')
    return widths


def _fit_neck(model: Any, written_for: Any) -> None:
    """Give the neck the maps of the strides that it was written for, at their new widths."""
    own, given = _widths(written_for), _widths(model.backbone)
    if own == given:
        return
    neck = next(dicts_in(model.get('neck')), None)
    if neck is None or 'in_channels' not in neck:
        raise _unequal("it has no neck to take in the first row's backbone")
    if [*own] != [*given]:
        skipped = neck.get('start_level', 0)
        wanted = [*own][skipped:]
        if stages := model.backbone.get('out_indices'):
            given = _widths({**model.backbone, 'out_indices': tuple(range(max(stages) + 1))})
            model.backbone.out_indices = tuple(
                index for index, stride in enumerate(given) if stride in wanted
            )
            given = {stride: width for stride, width in given.items() if stride in wanted}
        if [*given] != wanted:
            raise _unequal(f'its neck reads strides {wanted}, and the backbone gives {[*given]}')
        neck.update(
            {
                key: neck[key] - skipped
                for key in ('start_level', 'end_level')
                if neck.get(key, 0) > 0
            }
        )
    widths = [*given.values()]
    neck.in_channels = widths[-1] if isinstance(neck.in_channels, int) else widths
