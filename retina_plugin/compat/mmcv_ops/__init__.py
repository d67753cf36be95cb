"""Fault: mmcv-lite has no `mmcv._ext`, so `import mmdet.models` fails.

Where the compiled module is absent, a stand-in serves the ops that MMDetection's detectors call.
Each has the signature that mmcv's Python wrapper uses, and so writes its results into tensors that
the wrapper made. Some arguments are the compiled op's scratch space, and are left alone.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from retina_plugin.compat.mmcv_ops.refusal import refuse

NAME = 'mmcv._ext'


class StandIn(ModuleType):
    """`mmcv._ext` on torch and torchvision. Calling an op that it lacks raises a UserError."""

    def __init__(self) -> None:
        super().__init__(NAME)
        self.__spec__ = importlib.machinery.ModuleSpec(NAME, None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__'):
            raise AttributeError(name)
        return partial(_run, name)


def _run(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    op = _ops().get(name, partial(refuse, name))
    return op(*arguments, **keywords)


@cache
def _ops() -> dict[str, Callable[..., Any]]:
    """Each op by name. They are imported for the first call, as torchvision takes a second."""
    from retina_plugin.compat.mmcv_ops import attention, convs, focal, rois, suppression

    modules = (attention, convs, focal, rois, suppression)
    return {op.__name__: op for module in modules for op in module.OPS}


def install() -> None:
    """Put the stand-in in place, unless the compiled module exists."""
    if NAME not in sys.modules and not importlib.util.find_spec(NAME):
        sys.modules[NAME] = StandIn()
