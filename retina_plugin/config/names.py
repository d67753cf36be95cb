"""A config's parts by name, where a pure-Python config has the classes themselves."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmdet import registry
from mmengine import Config, Registry
from mmengine.utils import get_object_from_string
from torch import nn

from retina_plugin.config.lookup import dicts_in, unshared

_PACKAGES = ('mmcv', 'mmdet', 'mmengine', 'retina_plugin', 'torch')
# The keys whose values a registry looks up, and imports if it must.
PART_KEYS = ('type', 'constructor', 'ema_type', 'resize_type', 'runner_type')


def registries() -> Iterator[Registry]:
    """Each of MMDetection's registries, and then its parent in MMEngine."""
    for own in vars(registry).values():
        if isinstance(own, Registry) and own.scope == 'mmdet':
            own.import_from_location()
            yield from (own, own.parent or own)


def is_known(kind: Any) -> bool:
    """Whether a class is ours or one of our libraries', and not the user's."""
    return kind.__module__.partition('.')[0] in _PACKAGES


def use_names(cfg: Config) -> None:
    """Make a pure-Python config one of the usual kind, which is saved as text that loads again.

    A class of the user's gets its dotted name, which a registry imports.
    """
    if not (imported := cfg._imported_names):
        return
    for name in imported:
        dict.pop(cfg._cfg_dict, name, None)
    cfg.default_scope = cfg.get('default_scope') or 'mmdet'  # Such configs often have None.
    _rename(cfg._cfg_dict, _importable_name)


def with_registered_names(node: Mapping[str, Any]) -> Any:
    """A copy of a piece of the user's config, for a file that may have nothing imported.

    A class that no registry has is registered under a name made from its module's, so that it is
    never taken for another class of its own name.
    """
    _rename(node := unshared(node), _storable_name)
    return node


def _rename(node: Any, rename: Callable[[Any], Any]) -> None:
    for part in dicts_in(node):
        part.update({key: rename(part[key]) for key in PART_KEYS if part.get(key)})


def _importable_name(kind: Any) -> Any:
    if not hasattr(kind, '__qualname__'):
        return kind
    return is_known(kind) and _registered_name(kind) or f'{kind.__module__}.{kind.__qualname__}'


def _storable_name(kind: Any) -> Any:
    if isinstance(kind, str):
        scope, _, name = kind.rpartition('.')
        if scope in ('', 'mmdet'):
            return name
        kind = get_object_from_string(kind) or kind
    if not hasattr(kind, '__qualname__'):
        return kind
    if registered := _registered_name(kind):
        return registered
    if kind.__module__.startswith('mmcv.transforms'):  # MMDetection's own add only box handling.
        return kind.__name__
    name = f'{kind.__module__}.{kind.__name__}'.replace('.', '__')
    is_layer = isinstance(kind, type) and issubclass(kind, nn.Module)
    for place in (registry.TASK_UTILS, registry.MODELS if is_layer else registry.TRANSFORMS):
        place.register_module(name, force=True, module=kind)
    return name


def _registered_name(kind: Any) -> str | None:
    """A name that means this very class in MMDetection's scope."""
    found = registries()
    for own, parent in zip(found, found):
        parts = {**parent.module_dict, **own.module_dict}
        if names := [name for name, part in parts.items() if part is kind]:
            return kind.__name__ if kind.__name__ in names else names[0]
    # NMS and the RoI layers are looked up in `mmcv.ops`.
    return kind.__name__ if kind.__module__.startswith('mmcv.ops') else None
