"""Workarounds for upstream faults, one to a file. Those that MMDetection needs apply on import."""

from retina_plugin.compat import find_loader, installation

installation.check()
find_loader.install()

from retina_plugin.compat import config_bases, hub_weights, mmcv_ops, safe_load  # noqa: E402

mmcv_ops.install()
safe_load.install()
hub_weights.install()
config_bases.install()
