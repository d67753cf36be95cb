"""Finding the subclasses, patches and hooks that a fast path would bypass.

Each check yields a phrase for every such obstacle, such as "MyHead overrides forward".
`falls_back` logs the first phrase, and its caller then runs MMDetection's own code.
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
    """Whether there is any obstacle. The first is logged, once for each `owner` and `path`.

    Args:
        owner: The object that has the fast path.
        path: The fast path's name in the log.
    """
    obstacle = next(iter(obstacles), None)
    if obstacle is None:
        return False
    logged = _logged_paths.setdefault(owner, set())
    if path not in logged:
        logged.add(path)
        print_log(f'{path} falls back, because {obstacle}.', 'current')
    return True


def record_methods(cls: ClassType) -> ClassType:
    """Record the methods of `cls` and its bases, so that `overrides` can tell when one changes."""
    for base in cls.__mro__:
        if base not in _original_methods:
            # The user's functions are left out: they are patches made before this import.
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
    """The changes to the method `name` in the classes that come after `cls` in `part`'s MRO.

    Such a change runs only if `cls` calls `super()`, which a fast path does not. It is a patch of
    one of MMDetection's classes, or a method of a later base class: for example, a method of
    `OtherHead` in `class MyHead(PriorRetinaHead, OtherHead)`.
    """
    classes = type(part).__mro__
    later_classes = classes[classes.index(cls) + 1 :]
    return _changed_in(later_classes, name)


def hooks(module: nn.Module) -> Iterator[str]:
    """The hooks that calling `module` itself would run, its own and the global ones."""
    for table in _HOOK_TABLES:
        if getattr(module, table) or getattr(torch_module, f'_global{table}'):
            yield f'a {type(module).__name__} has a hook'


def hooks_and_overrides(*modules: nn.Module) -> Iterator[str]:
    """The hooks and overrides that would be skipped if these modules were not called."""
    for module in modules:
        yield from hooks(module)
        yield from overrides(module, 'forward', '__call__')


def foreign_methods(part: Any, *names: str) -> Iterator[str]:
    """Those of the named methods that are the user's own code.

    Unlike `overrides`, this works on classes that `record_methods` has not seen.
    """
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
    """Whether a compiler or an exporter is recording the network, so that no fast path may run."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _changed_in(classes: Iterable[type], name: str) -> Iterator[str]:
    for cls in classes:
        if cls is nn.Module:  # Torch's tracers patch `nn.Module` itself, which is no user's change.
            continue
        original = _original_methods.get(cls, {}).get(name)
        if vars(cls).get(name) is not original:
            yield f'{cls.__name__} overrides {name}'


def _is_foreign(value: Any) -> bool:
    """Whether `value` is, or wraps, a function from outside `_LIBRARIES`."""
    if not isinstance(value, FunctionType):
        return False
    # Not `__module__`, which `functools.wraps` copies from the wrapped function.
    module_name = value.__globals__.get('__name__', '')
    if not _is_in_libraries(module_name):
        return True
    return _is_foreign(getattr(value, '__wrapped__', None))


def _is_in_libraries(module_name: str) -> bool:
    return module_name.partition('.')[0] in _LIBRARIES
