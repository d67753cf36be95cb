"""Which of two ways a training step is computed. For finite outputs, both give the same result.

A CPU spends its time on arithmetic, so its path skips the anchors and cells that don't matter. A
GPU spends its time on kernel launches and host syncs, so its path takes the whole batch at once, in
shapes that don't depend on the data.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_forced = False


def takes_gpu_path(device: torch.device) -> bool:
    """Whether work on `device` is done in few operations, none of which reads a result back."""
    return _forced or device.type != 'cpu'


@contextmanager
def gpu_path() -> Iterator[None]:
    """Have CPU tensors take the GPU's path, so that it can be checked with no card."""
    global _forced
    was_forced = _forced
    _forced = True
    try:
        yield
    finally:
        _forced = was_forced
