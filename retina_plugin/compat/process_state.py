"""Fault: an MMEngine runner changes the whole process, and never changes it back."""

import multiprocessing
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import DefaultScope, MessageHub, MMLogger
from mmengine.visualization import Visualizer


def forget_instances(timestamp: str) -> None:
    """Drop the named objects that a runner started in this second would take for its own."""
    for kind in (DefaultScope, MessageHub, MMLogger):
        for name in [name for name in kind._instance_dict if name.endswith(timestamp)]:
            del kind._instance_dict[name]
    for kind in _subclasses(Visualizer):
        kind._instance_dict.clear()


@contextmanager
def kept_state() -> Iterator[None]:
    """Put back random numbers, library settings and MMEngine's named objects after the block."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        np.random.seed()  # MMEngine draws an unseeded run's seed here, and would draw it again.
        in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(in_use))
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        start_method = multiprocessing.get_start_method(allow_none=True)
        undo.callback(multiprocessing.set_start_method, start_method, force=True)
        for name in ('benchmark', 'deterministic'):
            undo.callback(setattr, cudnn, name, getattr(cudnn, name))
        undo.callback(_set_determinism, torch.are_deterministic_algorithms_enabled())
        with suppress(ImportError):  # Windows has no such limit.
            import resource

            files = resource.RLIMIT_NOFILE
            undo.callback(resource.setrlimit, files, resource.getrlimit(files))
        named = {kind: dict(kind._instance_dict) for kind in _named_kinds()}
        undo.callback(_restore_instances, named)
        yield


def stop_workers(loader: Any) -> None:
    """End a data loader's persistent workers, which otherwise wait for the garbage collector."""
    if (iterator := getattr(loader, '_iterator', None)) is not None:
        iterator._shutdown_workers()
        loader._iterator = None


def _set_determinism(wanted: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != wanted:  # Setting it imports the compiler.
        torch.use_deterministic_algorithms(wanted)


def _subclasses(kind: Any) -> list[Any]:
    return [kind, *(below for child in kind.__subclasses__() for below in _subclasses(child))]


def _named_kinds() -> list[Any]:
    return [DefaultScope, MessageHub, MMLogger, *_subclasses(Visualizer)]


def _restore_instances(before: dict[Any, dict[str, Any]]) -> None:
    for logger in set(MMLogger._instance_dict.values()) - set(before[MMLogger].values()):
        while logger.handlers:
            with suppress(OSError):  # A full disk, which has been reported.
                logger.handlers.pop().close()
    for kind in _named_kinds():
        kind._instance_dict.clear()
        kind._instance_dict.update(before.get(kind, {}))
