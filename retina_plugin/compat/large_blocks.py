"""Fault: glibc's malloc returns each block over 32 MB to the system as soon as it is freed.

A training step on the CPU makes and frees its large feature maps anew, and so waits for the system
to clear each of their pages. That can be 40% of a step that has little arithmetic.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The numbers of mallopt's settings, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_NEVER = -1
_USUAL_MMAP_MAX = 65_536
_USUAL_MMAP_THRESHOLD = 32 * 2**20


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Within the block, freed memory stays with the process, to be used again."""
    if platform.libc_ver()[0] != 'glibc':
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        # malloc no longer adapts its two thresholds, so they get the values that it would reach.
        libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
        libc.malloc_trim(0)
