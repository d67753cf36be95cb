"""Whether a subclass, a patch or a hook could tell a fast path from stock's way of working.

Each check yields what it finds, in words, and `falls_back` logs the first.
"""

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from mmengine.logging import print_log
from torch import nn
from torch.nn.modules import module as torch_module

ClassType = TypeVar('ClassType', bound=type)

_HOOK_TABLES = ('_forward_hooks', '_forward_pre_hooks', '_backward_hooks', '_backward_pre_hooks')
_LIBRARIES = ('torch', 'timm', 'mmengine', 'mmcv', 'mmdet', 'retina_plugin')

_original_methods: dict[type, dict[str, Any]] = {}
_logged_paths: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def falls_back(owner: Any, path: str, obstacles: Iterable[str]) -> bool:
    """Whether anything stands in the way of `owner`'s fast `path`. The log says so once."""
    obstacle = next(iter(obstacles), None)
    if obstacle is None:
        return False
    logged = _logged_paths.setdefault(owner, set())
    if path not in logged:
        logged.add(path)
        print_log(f'{path} falls back, because {obstacle}.', 'current')
    return True


def record_methods(cls: ClassType) -> ClassType:
    """Note the methods of `cls` and its bases as the ones that the fast paths stand in for."""
    for base in cls.__mro__:
        if base not in _original_methods:
            # A patch may have been made before this package was imported.
            _original_methods[base] = {
                name: value for name, value in vars(base).items() if not _is_foreign(value)
            }
    return cls


def overrides(part: Any, *names: str) -> Iterator[str]:
    """Those of the named methods that a subclass, a mixin or a patch has changed on `part`."""
    for name in names:
        if name in vars(part):
            yield f'{type(part).__name__}.{name} is patched'
        yield from _changed_in(type(part).__mro__, name)


def overrides_in_bases(part: Any, cls: type, name: str) -> Iterator[str]:
    """The changes to a method that run only if that of `cls` calls `super()`.

    They are in a patched stock class, or in the second base of `class Both(Ours, Theirs)`.
    """
    classes = type(part).__mro__
    return _changed_in(classes[classes.index(cls) + 1 :], name)


def hooks(module: nn.Module) -> Iterator[str]:
    """The hooks that calling `module` itself would run, its own and the global ones."""
    for table in _HOOK_TABLES:
        if getattr(module, table) or getattr(torch_module, f'_global{table}'):
            yield f'a {type(module).__name__} has a hook'


def hooks_and_overrides(*modules: nn.Module) -> Iterator[str]:
    """Whatever expects each of these modules to be called."""
    for module in modules:
        yield from hooks(module)
        yield from overrides(module, 'forward', '__call__')


def foreign_methods(part: Any, *names: str) -> Iterator[str]:
    """Those of the named methods that are the user's own code, in a part of any class."""
    for cls in type(part).__mro__:
        for name in names:
            if _is_foreign(vars(cls).get(name)):
                yield f'{cls.__name__} overrides {name}'


def foreign_code(part: Any) -> Iterator[str]:
    """Code in `part` that is the user's own, and so may depend on anything."""
    if not _is_in_libraries(type(part).__module__):
        yield f'{type(part).__name__} is not a stock part'
    for name, value in vars(part).items():
        if callable(value) and hasattr(type(part), name):
            yield f'{type(part).__name__}.{name} is patched'


def is_traced() -> bool:
    """Whether a compiler or an exporter is recording the network, and wants its plain form."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _changed_in(classes: Iterable[type], name: str) -> Iterator[str]:
    for cls in classes:
        if cls is nn.Module:  # Tracers patch that for their own ends.
            continue
        original = _original_methods.get(cls, {}).get(name)
        if vars(cls).get(name) is not original:
            yield f'{cls.__name__} overrides {name}'


def _is_foreign(value: Any) -> bool:
    """Whether it is, or wraps, a function of the user's own."""
    if not isinstance(value, FunctionType):
        return False
    module_name = value.__globals__.get('__name__', '')  # `wraps` disguises `__module__`.
    if not _is_in_libraries(module_name):
        return True
    return _is_foreign(getattr(value, '__wrapped__', None))


def _is_in_libraries(module_name: str) -> bool:
    return module_name.partition('.')[0] in _LIBRARIES
