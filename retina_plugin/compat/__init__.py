"""Workarounds for upstream faults, one to a file. Those that MMDetection needs apply on import."""

from retina_plugin.compat import installation

installation.check()

from retina_plugin.compat import config_bases, hub_weights, mmcv_ops, safe_load  # noqa: E402

mmcv_ops.install()
safe_load.install()
hub_weights.install()
config_bases.install()
