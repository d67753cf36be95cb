"""The `retina` command. Its flags come from the commands' records."""

import argparse
import inspect
import io
import sys
from collections.abc import Sequence
from typing import Any

from retina_plugin.about import VERSION
from retina_plugin.commands.records import RECORDS
from retina_plugin.commands.records.base import Command
from retina_plugin.compat.installation import BrokenInstallation
from retina_plugin.errors import UserError
from retina_plugin.options import Option, flag

_SUMMARIES = {
    'check': 'report what is in a data set, and what is wrong with it',
    'train': 'train a detector',
    'test': 'score a model on labelled images, and list its mistakes',
    'predict': 'find objects in images and videos, and save the boxes and pictures',
    'export': 'write a model as an ONNX file',
    'import': "turn another library's RetinaNet into a model.pth",
    'doctor': 'test this machine: versions, devices, correctness and speed',
    'analyze': "draw the focal loss paper's figures for a model and its data",
    'benchmark': 'compare configs by size, speed, memory and AP',
    'tool': "run one of MMDetection's own tools, such as browse_dataset",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows can't hold every class name.
        sys.stdout.reconfigure(errors='backslashreplace')
    try:
        return parse(RECORDS[_pick_command(argv)], argv[1:]).main()
    except KeyboardInterrupt as stop:
        return getattr(stop, 'status', 130)
    except (UserError, BrokenInstallation) as error:
        print(f'error: {error}', file=sys.stderr)
        return 1


def _pick_command(argv: Sequence[str]) -> str:
    """The command that `argv` starts with. Exits after `--help`, `--version` or a mistake."""
    parser = argparse.ArgumentParser(
        prog='retina',
        description='Train, score and deploy RetinaNet object detectors.',
        epilog="`retina COMMAND --help` lists a command's flags.",
    )
    parser.add_argument('--version', action='version', version=f'retina-plugin {VERSION}')
    commands = parser.add_subparsers(dest='command', metavar='COMMAND', required=True)
    for name in RECORDS:
        commands.add_parser(name, help=_SUMMARIES[name])
    return parser.parse_args(argv[:1]).command


def parse(record: type[Command], argv: Sequence[str]) -> Command:
    """The record that these words describe. Exits after `--help`, or a flag that is unknown."""
    if record.passes_words_on and argv and not argv[0].startswith('-'):
        return record.of_call(argv[0], argv[1:] or None)
    prog, options = f'retina {record.__name__.lower()}', record.options()
    parser = argparse.ArgumentParser(prog=prog, description=record.purpose())
    for name in record.words:
        each = options[name]
        many = each.kind.parsing.keys() & {'nargs', 'action'}
        nargs = ('+' if many else None) if each.required else ('*' if many else '?')
        parser.add_argument(name.upper(), nargs=nargs, help=each.help)  # type: ignore[arg-type]

    # The flags are listed under the record that declares them. A word has none unless it names one.
    unlisted = {name for name in options if name not in record.words or options[name].flags}
    for part in record.__mro__:
        title = str(part.__doc__).partition('.')[0].lower()
        group = parser if part is record else parser.add_argument_group(title)
        for name in [name for name in inspect.get_annotations(part) if name in unlisted]:
            unlisted.remove(name)
            each = options[name]
            group.add_argument(*each.flags or [flag(name)], dest=name, **_settings(each))

    given = vars(parser.parse_intermixed_args(argv))
    for name in record.words:
        word, flagged = given.pop(name.upper()), given.get(name)
        given[name] = word + flagged if flagged else word or None
    return record(**given)


def _settings(option: Option) -> dict[str, Any]:
    settings, text = dict(option.kind.parsing), option.help
    if option.metavar:
        settings['metavar'] = option.metavar
    if settings.get('action') == 'append':
        text += ' May be repeated.'
    if option.default not in (None, (), {}) and option.default is not False and option.in_python:
        text += f' Default: {option.default}.'
    return dict(settings, required=option.required, help=text.replace('%', '%%'))
