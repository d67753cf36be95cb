"""Fault: a registry imports any name that it doesn't know, even one read from a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.registry import registry


@contextmanager
def no_registry_imports() -> Iterator[None]:
    """Within the block, a name that isn't registered is simply not found."""
    stock = registry.get_object_from_string
    registry.get_object_from_string = lambda obj_name: None
    try:
        yield
    finally:
        registry.get_object_from_string = stock
