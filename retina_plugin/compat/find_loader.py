"""Fault: MMEngine and mmcv call `pkgutil.find_loader`, which Python 3.14 removed."""

import importlib.util
import pkgutil
from importlib.abc import Loader


def find_loader(name: str) -> Loader | None:
    """The loader of a module, or None if there is no such module."""
    spec = importlib.util.find_spec(name)
    return spec.loader if spec else None


def install() -> None:
    """Put the function back where it is missing."""
    vars(pkgutil).setdefault('find_loader', find_loader)
