"""Applying `--cfg-options`, and refusing a key that nothing would read."""

import copy
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from mmdet import registry
from mmengine import Config, Registry
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.errors import UserError, nearest

_RUN_KEYS = {*inspect.signature(Runner).parameters} | {
    *['activation_checkpointing', 'compile', 'efficient_conv_bn_eval', 'find_unused_parameters'],
    *['model_wrapper_cfg', 'runner_type', 'sync_bn', 'tta_model', 'tta_pipeline'],
    *['device', 'fit_warmup', 'image_size_flag'],
}
_LOADER = ' '.join([*inspect.signature(DataLoader.__init__).parameters, 'num_batch_per_epoch'])
_HOOKS = 'checkpoint logger param_scheduler runtime_info sampler_seed timer visualization'
# The keys of the dicts that name no class.
_SECTIONS = {
    **{f'{stage}_dataloader': _LOADER for stage in ('train', 'val', 'test')},
    'default_hooks': f'{_HOOKS} best_model curves divergence interrupt progress val_loss',
    'randomness': 'seed deterministic diff_rank_seed',
    'auto_scale_lr': 'enable base_batch_size',
    'env_cfg': 'cudnn_benchmark dist_cfg mp_cfg resource_limit',
    'clip_grad': 'max_norm norm_type clip_value error_if_nonfinite foreach',
    'nms': 'iou_threshold class_agnostic max_num method min_score offset score_threshold sigma '
    'split_thr',
}
# What builds a part takes these out first.
_FOR_BUILDERS = {
    *['type', '_delete_', '_scope_', 'constructor', 'convert_to_iter_based', 'paramwise_cfg'],
    *['priority', 'requires_grad'],
}
_KEY_IN_SOURCE = re.compile(r"""(?<=cfg\.)\w+|(?<=['"])\w+(?=['"])""")


def apply_overrides(cfg: Config, settings: Mapping[str, Any]) -> None:
    """Set each dotted key.

    Raises:
        UserError: A key doesn't fit the config, or nothing would read it.
    """
    before = cfg.to_dict()
    try:
        cfg.merge_from_dict(copy.deepcopy(dict(settings)))
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f'--cfg-options does not fit the config: {error}') from error
    for path in _paths(settings):
        _check(cfg, before, path)


def _paths(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    for key, value in settings.items():
        inner = _paths(value) if value and isinstance(value, Mapping) else [[]]
        yield from (str(key).split('.') + rest for rest in inner)


def _check(cfg: Config, old: Any, path: list[str]) -> None:
    imports = (cfg.get('custom_imports') or {}).get('imports') or []
    # The user's own parts may read any variable of the config that they came with.
    is_theirs = path[0] in old and imports not in ([], ['retina_plugin'], 'retina_plugin')
    if path[0] not in _RUN_KEYS and not is_theirs:
        raise UserError(f'--cfg-options {".".join(path)}: {_why_unread(old, path[0])}')
    new: Any = cfg
    for depth, key in enumerate(path):
        if isinstance(new, list | tuple) and key.isdecimal():
            new, old = new[int(key)], old[int(key)] if isinstance(old, list | tuple) else {}
            continue
        if not isinstance(new, Mapping | Config) or key not in new:
            return
        old = old if isinstance(old, Mapping) else {}
        is_hook = path[:depth] == ['default_hooks'] and 'type' in (new[key] or ())
        if depth and key not in {*old, *_FOR_BUILDERS} and not is_hook:
            known = _keys_read(cfg, new, path[:depth])
            if known is not None and key not in known:
                raise UserError(
                    f'--cfg-options {".".join(path)}: {type_name(new) or path[depth - 1]} has no '
                    f'setting {key!r}.{nearest(key, {*known, *old})}'
                )
        new, old = new[key], old.get(key)


def _why_unread(cfg: dict[str, Any], name: str) -> str:
    places = ['.'.join(path) for path in _paths({k: v for k, v in cfg.items() if k in _RUN_KEYS})]
    places = [p for p in places if p.rpartition('.')[2] in (name, name.rpartition('_')[2])]
    hint = f' Did you mean {" or ".join(places[:3])}?' if places else ''
    if name in cfg:
        return f'{name} was used when the config was loaded, and nothing reads it later.{hint}'
    return f'a config has no setting {name!r}.{hint or nearest(name, _RUN_KEYS)}'


def _keys_read(cfg: Config, part: Mapping[str, Any], path: list[str]) -> set[str] | None:
    """The keys that this dict may have, or None if there is no telling."""
    if path[-1] in _SECTIONS:
        return set(_SECTIONS[path[-1]].split())
    if 'type' in part:
        each = [_parameters(kind) for kind in _classes_named(part)]
        return None if not each or None in each else set().union(*filter(None, each))
    if path[0] == 'model' and {'train_cfg', 'test_cfg'} & {*path}:
        # Any of the model's parts may look a key up, so their source is the only list of them.
        kinds = [kind for part in dicts_in(cfg.model) for kind in _classes_named(part)]
        modules = {base.__module__ for kind in kinds for base in kind.__mro__}
        modules |= {name for name in sys.modules if name.startswith('retina_plugin.models.')}
        try:
            source = [inspect.getsource(sys.modules[name]) for name in modules - {'builtins'}]
        except (OSError, TypeError):  # A part that was defined in a notebook.
            return None
        return set(_KEY_IN_SOURCE.findall('\n'.join(source)))
    return None


def _classes_named(part: Mapping[str, Any]) -> list[type]:
    found = []
    for own in vars(registry).values():
        if isinstance(own, Registry) and own.scope == 'mmdet':
            own.import_from_location()
            found += [each.module_dict.get(type_name(part)) for each in (own, own.parent or own)]
    return [kind for kind in found if isinstance(kind, type)]


def _parameters(kind: type) -> set[str] | None:
    """A class's settings, with those that it hands on to its bases. None if it takes any."""
    names: set[str] = set()
    for init in (vars(base)['__init__'] for base in kind.__mro__[:-1] if '__init__' in vars(base)):
        spec = inspect.getfullargspec(inspect.unwrap(init))
        names.update(spec.args[1:], spec.kwonlyargs)
        if spec.varkw is None:
            break
        try:
            source = inspect.getsource(init)
        except (OSError, TypeError):
            return None
        # Besides the signature, and the call of the base's own, any mention may be a use.
        hands_on = re.search(rf'\.__init__\((?:[^()]|\([^()]*\))*\*\*{spec.varkw}\b', source)
        if len(re.findall(rf'\b{spec.varkw}\b', source)) > 1 + bool(hands_on):
            return None
        if not hands_on:
            break
    return names
