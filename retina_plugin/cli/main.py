"""The `retina` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from retina_plugin.about import COMMANDS, pick_command
from retina_plugin.errors import UserError, as_user_errors


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    name = pick_command(argv)
    module = importlib.import_module(f'retina_plugin.cli.{COMMANDS[name][0]}')
    parser = argparse.ArgumentParser(prog=f'retina {name}', description=module.__doc__)
    module.add_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:])
    try:
        with as_user_errors():
            return module.run(args) or 0
    except KeyboardInterrupt as stop:
        return getattr(stop, 'status', 130)
    except UserError as error:
        print(f'error: {error}', file=sys.stderr)
        return 1
