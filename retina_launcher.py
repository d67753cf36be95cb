"""The `retina` script. It is outside the package, because importing that loads torch."""

import importlib.util
import os
import runpy
import sys


def main() -> int:
    """Answer `--help` and `--version` at once, and import the package only for a command."""
    spec = importlib.util.find_spec('retina_plugin')
    assert spec and spec.origin
    package = os.path.dirname(spec.origin)
    runpy.run_path(os.path.join(package, 'about.py'))['pick_command'](sys.argv[1:])
    return importlib.import_module('retina_plugin.cli.main').main()
