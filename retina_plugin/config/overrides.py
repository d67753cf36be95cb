"""Applying `--cfg-options`, and refusing a key that nothing would read."""

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine import Config
from mmengine.runner import Runner
from mmengine.utils import get_object_from_string
from torch.utils.data import DataLoader

from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.config.names import is_known, registries
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError, nearest

_RUN_KEYS = {*inspect.signature(Runner).parameters} | {
    *['activation_checkpointing', 'compile', 'efficient_conv_bn_eval', 'find_unused_parameters'],
    *['model_wrapper_cfg', 'runner_type', 'sync_bn', 'tta_model', 'tta_pipeline'],
    *['auto_amp', 'auto_batch', 'auto_views', 'auto_workers'],
    *['auto_epochs', 'auto_tile', 'auto_window', 'device', 'fit_warmup'],
}
_LOADER = ' '.join([*inspect.signature(DataLoader.__init__).parameters, 'num_batch_per_epoch'])
_HOOKS = 'checkpoint logger param_scheduler runtime_info sampler_seed timer visualization'
# The keys of the dicts that name no class.
_SECTIONS = {
    **{f'{stage}_dataloader': _LOADER for stage in ('train', 'val', 'test')},
    'default_hooks': f'{_HOOKS} best_model buffers curves divergence interrupt progress val_loss',
    'randomness': 'seed deterministic diff_rank_seed',
    'auto_batch': 'memory steps',
    'auto_epochs': 'epochs images power least validations',
    'auto_scale_lr': 'enable base_batch_size',
    'env_cfg': 'cudnn_benchmark dist_cfg keep_memory mp_cfg resource_limit',
    'dist_cfg': 'backend init_backend init_method port timeout',
    'mp_cfg': 'mp_start_method opencv_num_threads',
    'metainfo': 'classes palette category_ids',
    'clip_grad': 'max_norm norm_type clip_value error_if_nonfinite foreach',
    'nms': 'iou_threshold class_agnostic max_num method min_score offset score_threshold sigma '
    'split_thr',
}
# What builds a part takes these out first.
_FOR_BUILDERS = {
    *['type', '_delete_', '_scope_', 'constructor', 'convert_to_iter_based', 'paramwise_cfg'],
    *['priority', 'requires_grad'],
}
# A model's two plain dicts, as RetinaNet reads them, and what MMDetection's other detectors add.
_RETINANET = {
    'train_cfg': 'allowed_border assigner miner pos_weight sampler',
    'test_cfg': 'max_per_img min_bbox_size nms nms_pre score_thr',
}
_OTHER_DETECTORS = """
    alpha async_sleep_interval augments beta carl center_ratio chunked_size cls_pseudo_thr conf_thr
    corner_topk distance_threshold dynamic_rcnn extract_feat_on filter_low_score filter_thr
    forward_on freeze_teacher ga_assigner ga_sampler ignore_ratio importance_sample_ratio init
    initial_assigner initial_epoch instance_on iou_thr isr jitter_scale jitter_times kernel
    local_maximum_kernel mask_size mask_thr mask_thr_binary max_num max_num_grid max_per_image
    min_pseudo_bbox_wh neg_pos_ratio nms_across_levels nms_cfg nms_post nms_thr num_points
    object_mask_thr oversample_ratio panoptic panoptic_on pos_radius predict_on rcnn refine
    pseudo_label_initial_score_thr reg_assigner reg_pseudo_thr rpn rpn_proposal rpn_pseudo_thr
    scale_factor semantic_on sigma smoothl1_beta subdivision_num_points subdivision_steps
    sup_weight top_k topk unsup_weight
"""
_PARAMWISE = """
    bias_decay_mult bias_lr_mult bypass_duplicate custom_keys dcn_offset_lr_mult decay_rate
    decay_type dwconv_decay_mult flat_decay_mult norm_decay_mult num_layers
"""
# A class that `is_known` hands its `**kwargs` to its base, but for those listed below.
_DROP_KWARGS = 'BaseBBoxCoder BaseSampler CheckpointHook MaskPseudoSampler PseudoSampler'
_PASS_KWARGS_ELSEWHERE = """CombinedSampler MMFullyShardedDataParallel MultiheadAttention
    MMSeparateDistributedDataParallel ZeroRedundancyOptimizer"""
_TAKEN_FROM_KWARGS = {'RetinaDataset': list(DataOptions.options()), 'RandomSampler': ['rng']}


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
    for path in key_paths(settings):
        _check(cfg, before, path)


def key_paths(settings: Mapping[str, Any]) -> Iterator[list[str]]:
    """The keys that lead to each value, whether they were given dotted or nested."""
    for key, value in settings.items():
        inner = key_paths(value) if value and isinstance(value, Mapping) else [[]]
        yield from (str(key).split('.') + rest for rest in inner)


def names_in(settings: Mapping[str, Any]) -> set[str]:
    """The last word of each key, whether it is dotted or lies inside a whole step."""
    return {str(key).rpartition('.')[2] for part in dicts_in(settings) for key in part}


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
                owner = type_name(new) or path[depth - 1]
                hint = _deeper(old, key, path[:depth]) or nearest(key, known & {*old})
                hint = hint or nearest(key, {*known, *old} - {'type'})
                raise UserError(
                    f'--cfg-options {".".join(path)}: {owner} has no setting {key!r}.{hint}'
                )
        if key == 'type' and _is_registered(old.get(key)) and not _is_registered(new[key]):
            hint = nearest(new[key], _registered_names())
            raise UserError(
                f'--cfg-options {".".join(path)}: no part is called {new[key]!r}.{hint}'
            )
        new, old = new[key], old.get(key)


def _is_registered(name: Any) -> bool:
    """A class or a dotted name needs no registry."""
    if not isinstance(name, str) or '.' in name:
        return name is not None
    return name in _registered_names()


def _registered_names() -> set[str]:
    return {name for registry in registries() for name in registry.module_dict}


def _why_unread(cfg: dict[str, Any], name: str) -> str:
    used = {key: value for key, value in cfg.items() if key in _RUN_KEYS}
    hint = _deeper(used, name) or _deeper(used, f'max_{name}')
    if not hint and name not in cfg:
        hint = nearest(name, _RUN_KEYS)
    hint = hint or _deeper(used, name.rpartition('_')[2])
    if name in cfg:
        return f'{name} was used when the config was loaded, and nothing reads it later.{hint}'
    return f'a config has no setting {name!r}.{hint}'


def _deeper(node: Mapping[str, Any], name: str, above: Sequence[str] = ()) -> str:
    """A sentence that suggests the keys further inside `node` that end in `name`, if any do."""
    places = ['.'.join([*above, *path]) for path in key_paths(node) if path[-1] == name]
    return f' Did you mean {" or ".join(places[:3])}?' if places else ''


def _keys_read(cfg: Config, part: Mapping[str, Any], path: list[str]) -> set[str] | None:
    """The keys that this dict may have, or None if there is no telling."""
    if path[-1] in _SECTIONS:
        return set(_SECTIONS[path[-1]].split())
    if 'type' in part:
        by_class = [_parameters(kind) for kind in _classes_named(part)]
        if not by_class or None in by_class:
            return None
        return set().union(*filter(None, by_class))
    if path[-2:-1] == ['custom_keys']:  # Any other key is the optimiser's, for this group.
        return {
            'lr_mult',
            'decay_mult',
            *(_keys_read(cfg, cfg.optim_wrapper.optimizer, ['']) or ()),
        }
    if path[-1] == 'paramwise_cfg':
        constructor = dict(type=cfg.optim_wrapper.get('constructor', ''))
        return None if _is_users(constructor) else set(_PARAMWISE.split())
    if path[0] != 'model' or path[-1] not in (*_RETINANET, 'rpn', 'rpn_proposal', 'rcnn'):
        return None
    heads = (part for part in dicts_in(cfg.model) if 'Head' in type_name(part))
    if any(map(_is_users, [cfg.model, cfg.model.get('bbox_head') or {}, *heads])):
        return None
    if type_name(cfg.model.get('bbox_head') or {}) in ('RetinaHead', 'PriorRetinaHead'):
        return set(_RETINANET.get(path[-1], '').split())
    return set(' '.join([*_RETINANET.values(), _OTHER_DETECTORS]).split())


def _is_users(part: Mapping[str, Any]) -> bool:
    """Whether it names a class of the user's, which may look up any key in a plain dict."""
    return not all(map(is_known, _classes_named(part)))


def _classes_named(part: Mapping[str, Any]) -> list[type]:
    if isinstance(kind := part.get('type'), str) and '.' in kind:
        kind = get_object_from_string(kind)
    if isinstance(kind, type):
        return [kind]
    found = (registry.module_dict.get(type_name(part)) for registry in registries())
    return [kind for kind in found if isinstance(kind, type)]


def _parameters(kind: type) -> set[str] | None:
    """A class's settings, with those that it hands on to its bases. None if it takes any."""
    names: set[str] = set()
    spec = None
    for base in (base for base in kind.__mro__[:-1] if '__init__' in vars(base)):
        spec = inspect.getfullargspec(inspect.unwrap(vars(base)['__init__']))
        names.update(spec.args[1:], spec.kwonlyargs, _TAKEN_FROM_KWARGS.get(base.__name__, ()))
        if spec.varkw is None or base.__name__ in _DROP_KWARGS.split():
            return names
        if base.__name__ in _PASS_KWARGS_ELSEWHERE.split() or not is_known(base):
            break
    return None if spec else names
