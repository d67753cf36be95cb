"""Workarounds for upstream faults, one to a file. The part that needs one calls its `install`.

A few have to come before any part is built. They let MMDetection be imported, add to torch's and
MMEngine's tables of what a checkpoint may be, and let a config name ours as a base.
"""

from importlib import import_module

from wrapt import register_post_import_hook

from retina_plugin.compat import find_loader, mmcv_ops


def install() -> None:
    """Put each of those few in place, now or as soon as its library is imported."""
    find_loader.install()
    register_post_import_hook(lambda _: _check_installation(), 'mmengine')
    register_post_import_hook(lambda _: mmcv_ops.install(), 'mmcv')
    _import_after('mmengine', 'config_bases')
    _import_after('mmengine.runner', 'safe_load')
    _import_after('mmengine.runner', 'hub_weights')


def _check_installation() -> None:
    import_module(f'{__name__}.installation').check()


def _import_after(library: str, workaround: str) -> None:
    """Such a module installs itself on its last line, as it may be what imports the library."""
    register_post_import_hook(lambda _: import_module(f'{__name__}.{workaround}'), library)
