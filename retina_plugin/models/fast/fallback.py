"""Whether a subclass, a patch or a hook could tell a fast path from stock's way of working.

Each check yields what it finds, in words, and `steps_aside` logs the first.
"""

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from mmengine.logging import print_log
from torch import nn
from torch.nn.modules import module as all_modules

T = TypeVar('T', bound=type)

_HOOKS = '_forward_hooks', '_forward_pre_hooks', '_backward_hooks', '_backward_pre_hooks'
_LIBRARIES = 'torch', 'timm', 'mmengine', 'mmcv', 'mmdet', 'retina_plugin'
_as_written: dict[type, dict[str, Any]] = {}
_said: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def remembered(cls: T) -> T:
    """Note the methods of `cls` and its bases as the ones that the fast paths stand in for."""
    for base in cls.__mro__:
        # A patch may have been made before this package was imported.
        _as_written.setdefault(base, {k: v for k, v in vars(base).items() if not _is_foreign(v)})
    return cls


def _is_foreign(value: Any) -> bool:
    """Whether it is, or wraps, a function of the user's own. `wraps` disguises `__module__`."""
    if not isinstance(value, FunctionType):
        return False
    package = value.__globals__.get('__name__', '').partition('.')[0]
    return package not in _LIBRARIES or _is_foreign(getattr(value, '__wrapped__', None))


def overrides(part: Any, *names: str) -> Iterator[str]:
    """Those of the named methods that a subclass, a mixin or a patch has changed on `part`."""
    for name in names:
        if name in vars(part):
            yield f'{type(part).__name__}.{name} is patched'
        yield from _changed(type(part).__mro__, name)


def overrides_behind(part: Any, ours: type, name: str) -> Iterator[str]:
    """The changes to a method that run only if that of `ours` calls `super()`.

    They are in a patched stock class, or in the second base of `class Both(Ours, Theirs)`.
    """
    classes = type(part).__mro__
    return _changed(classes[classes.index(ours) + 1 :], name)


def _changed(classes: Iterable[type], name: str) -> Iterator[str]:
    for cls in classes:
        changed = vars(cls).get(name) is not _as_written.get(cls, {}).get(name)
        if changed and cls is not nn.Module:  # Tracers patch that for their own ends.
            yield f'{cls.__name__} overrides {name}'


def foreign_methods(part: Any, *names: str) -> Iterator[str]:
    """Those of the named methods that are the user's own code, in a part of any class."""
    for cls in type(part).__mro__:
        for name in names:
            if _is_foreign(vars(cls).get(name)):
                yield f'{cls.__name__} overrides {name}'


def hooks(module: nn.Module) -> Iterator[str]:
    """The hooks that calling `module` itself would run."""
    for kind in _HOOKS:
        if getattr(module, kind) or getattr(all_modules, f'_global{kind}'):
            yield f'a {type(module).__name__} has a hook'


def watchers(*modules: nn.Module) -> Iterator[str]:
    """Whatever expects each of these modules to be called."""
    for module in modules:
        yield from hooks(module)
        yield from overrides(module, 'forward', '__call__')


def foreign_code(part: Any) -> Iterator[str]:
    """Code in `part` that is the user's own, and so may depend on anything."""
    if type(part).__module__.partition('.')[0] not in _LIBRARIES:
        yield f'{type(part).__name__} is not a stock part'
    for name, value in vars(part).items():
        if callable(value) and hasattr(type(part), name):
            yield f'{type(part).__name__}.{name} is patched'


def is_traced() -> bool:
    """Whether a compiler or an exporter is recording the network, and wants its plain form."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def steps_aside(owner: Any, path: str, reasons: Iterable[str]) -> bool:
    """Whether there is any reason not to take `owner`'s fast `path`. The log says so once."""
    reason = next(iter(reasons), None)
    if reason is not None and path not in _said.setdefault(owner, set()):
        _said[owner].add(path)
        print_log(f'{path} steps aside, because {reason}.', 'current')
    return reason is not None
