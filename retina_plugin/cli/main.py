"""The `retina` command."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence

import torch

from retina_plugin.errors import UserError

COMMANDS = ('check', 'train', 'test', 'predict', 'export', 'analyze', 'benchmark')
_UNKNOWN_KEY = re.compile(r"(\w+)\.__init__\(\) got an unexpected keyword argument ('.*?')")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog='retina', description='RetinaNet for MMDetection.')
    commands = parser.add_subparsers(metavar='COMMAND', required=True)
    # Only the command in use is imported, so that none pays for another's libraries.
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = importlib.import_module(f'retina_plugin.cli.{name}')
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        mistake = _users_mistake(error)
        if mistake is None:
            raise
        print(f'error: {mistake}', file=sys.stderr)
        return 1


def _users_mistake(error: BaseException | None) -> BaseException | None:
    """The error to print, looking behind those that MMEngine wraps around it."""
    if isinstance(error, OSError) and error.filename:
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return UserError('The GPU ran out of memory. Lower --batch-size or --image-size.')
    if isinstance(error, TypeError) and (unknown := _UNKNOWN_KEY.search(str(error))):
        return UserError(f'{unknown[1]} has no setting {unknown[2]}. Check the config and flags.')
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error
