"""Finding and loading configs, by path or by shipped name."""

import os
from pathlib import Path

from mmengine import Config

from retina_plugin.choices import RECIPES
from retina_plugin.compat.config_bases import CONFIG_DIR, resolve_base
from retina_plugin.config.names import use_names
from retina_plugin.errors import UserError, nearest


def shipped_configs() -> list[str]:
    """The names that commands accept in place of a config's path."""
    paths = (path.relative_to(CONFIG_DIR) for path in CONFIG_DIR.rglob('*.py'))
    return sorted(path.with_suffix('').as_posix() for path in paths if path.parts[0] != '_base_')


def config_path(name: str | os.PathLike[str]) -> str:
    """The file for a path, a recipe's word, a shipped config's name, or `mmdet::folder/file.py`.

    Raises:
        UserError: There is no such config.
    """
    name = os.fspath(name)
    if Path(name).is_file():
        return name
    if '::' in name:
        return resolve_base(name, '')[0]
    name = RECIPES.get(name, name)
    for shipped in shipped_configs():
        if name.removesuffix('.py') in (shipped, Path(shipped).name):
            return str(CONFIG_DIR / f'{shipped}.py')
    hint = nearest(name, [*RECIPES, *shipped_configs()])
    if os.path.isdir(name):
        hint = f' To train on that folder, write --data {name}.'
    raise UserError(f'There is no config {name}.{hint} Give a path, or one of these:{_listing()}')


def _listing() -> str:
    """A line on each config, the recipes first."""
    by_name = RECIPES | {name: name for name in shipped_configs()}
    return ''.join(f'\n  {word}: {_purpose(name)}' for word, name in by_name.items())


def _purpose(shipped: str) -> str:
    """A shipped config's first line is a comment that says what it is for."""
    text = (CONFIG_DIR / f'{shipped}.py').read_text(encoding='utf-8')
    return text.partition('\n')[0].removeprefix('# ')


def load_config(name: str | os.PathLike[str]) -> Config:
    """Load the config that `config_path` finds.

    Raises:
        UserError: It is missing, or it or one of its bases can't be read.
    """
    path = config_path(name)
    try:
        cfg = Config.fromfile(path)
        use_names(cfg)
        return cfg
    except Exception as error:  # A config is the user's program, so it can raise anything.
        raise UserError(f'Could not load the config {path}: {error}') from error
