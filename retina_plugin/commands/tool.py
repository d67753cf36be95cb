"""`retina tool`: MMDetection's own scripts, which can't import its models on mmcv-lite alone."""

import runpy
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from textwrap import fill
from unittest.mock import patch

import mmdet

from retina_plugin.commands.records.tool import Tool
from retina_plugin.config.catalog import config_path, shipped_configs
from retina_plugin.errors import UserError, nearest

_TOOLS = Path(mmdet.__file__).parent / '.mim' / 'tools'
_PIP_NAMES = {  # Where they are not the module's.
    'model_archiver': 'torch-model-archiver',
    'panopticapi': 'git+https://github.com/cocodataset/panopticapi.git',
}


def run(options: Tool) -> None:
    tools = shipped_tools()
    if options.name is None:
        print(f'{_listed(tools)}\n\n`retina tool NAME --help` describes one.')
    elif script := tools.get(options.name.removesuffix('.py')):
        _run(script, _with_config_found(options.arguments or ()))
    else:
        hint = nearest(options.name, tools)
        raise UserError(f'There is no tool {options.name}.{hint} `retina tool` lists them.')


def main(options: Tool) -> int:
    options.call()
    return 0


def shipped_tools() -> dict[str, Path]:
    """Each script by its name. One in a folder's folder has that too, as `mot/browse_dataset`."""
    paths = sorted(_TOOLS.rglob('*.py'), key=lambda path: (_group(path), path))
    return {
        path.relative_to(_TOOLS / _group(path)).with_suffix('').as_posix(): path
        for path in paths
        if b'__main__' in path.read_bytes()
    }


def _group(script: Path) -> str:
    return ''.join(script.parent.relative_to(_TOOLS).parts[:1])


def _listed(tools: dict[str, Path]) -> str:
    return '\n'.join(
        f'{group.replace("_", " ") or "runs"}:\n'
        + fill('  '.join(names), 100, initial_indent='  ', subsequent_indent='  ')
        for group, names in groupby(tools, lambda name: _group(tools[name]))
    )


def _with_config_found(words: Sequence[str]) -> list[str]:
    """With the first config's path for its name. A later word may be a folder of that name."""
    names = {name for each in shipped_configs() for name in (each, Path(each).name)}
    for at, word in enumerate(words):
        if word.removesuffix('.py') in names or word.startswith(('mmdet::', 'retina_plugin::')):
            return [*words[:at], config_path(word), *words[at + 1 :]]
        if word.endswith('.py'):
            break
    return list(words)


def _run(script: Path, words: list[str]) -> None:
    path = [str(_TOOLS.parent), *sys.path]  # One tool imports another, as `tools.analysis_tools`.
    try:
        with patch.multiple(sys, argv=[str(script), *words], path=path):
            runpy.run_path(str(script), run_name='__main__')
    except SystemExit as stop:
        if stop.code:
            raise UserError(f'{script.stem} stopped with the status {stop.code!r}.') from None
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name and '.' not in error.name:
            package = _PIP_NAMES.get(error.name, error.name)
            raise UserError(f'{script.stem} needs {error.name}: pip install {package}') from error
        raise UserError(f'{script.stem} could not import what it needs: {error}') from error
