"""Giving `--resume` the flags that its run began with."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from retina_plugin.choices import RECIPES
from retina_plugin.commands.records.train import Train
from retina_plugin.config.catalog import shipped_configs
from retina_plugin.config.names import PART_KEYS, registries
from retina_plugin.config.options import flag_words
from retina_plugin.engine.checkpoints.folder import last_checkpoint, peek
from retina_plugin.engine.checkpoints.settings import saved_flags
from retina_plugin.errors import UserError
from retina_plugin.modelfile.stored_config import plain

_NOT_KEPT = ('resume', 'work_dir', 'launcher', 'local_rank')
_PATHS = (
    'data',
    'images',
    'val_data',
    'corrections',
    'class_file',
    'load_from',
    'teacher',
    'empty',
)
# Flags and settings that decide one thing. Giving any of them replaces all that were kept.
_RIVALS = (
    {'epochs', 'train_cfg.max_epochs', 'train_cfg.max_iters'},
    {'batch_size', 'train_dataloader.batch_size'},
    {'seed', 'randomness.seed'},
    {'amp', 'no_amp', 'optim_wrapper.type'},
    {'no_amp', 'optim_wrapper.dtype'},
    {'tile', 'image_size'},
)
_IMPORTING_KEYS = {'custom_imports', '_scope_', 'default_scope', 'visualizer'}


def flags_to_save(options: Train) -> dict[str, Any]:
    """What a checkpoint records of the command, as plain data that holds from any folder."""
    flags = {name: value for name, value in options.given().items() if name not in _NOT_KEPT}
    for name in flags.keys() & _PATHS:
        value = flags[name]
        flags[name] = _absolute(value) if isinstance(value, str) else tuple(map(_absolute, value))
    if 'cfg_options' in flags:
        settings = _dotted(flags['cfg_options'])
        flags['cfg_options'] = {key: plain(value) for key, value in settings.items()}
    return flags


def checkpoint_to_resume(options: Train, work_dir: str) -> dict[str, Any] | None:
    """A look at the file that will be resumed. The runner says what is wrong, if there is none."""
    if not options.resume:
        return None
    if options.resume in (True, 'auto'):
        return last_checkpoint(Path(work_dir))
    return peek(Path(str(options.resume)))


def with_kept_flags(options: Train, checkpoint: Mapping[str, Any]) -> tuple[Train, list[str]]:
    """The options, with those of the checkpoint that they don't replace, and a sentence on that.

    Raises:
        UserError: One that is missing could run code, so it must be typed again.
    """
    given = options.given()
    own_settings = _dotted(options.cfg_options)
    replaced = {*given, *own_settings}
    for rivals in _RIVALS:
        if rivals & {*given, *own_settings}:
            replaced |= rivals

    saved = saved_flags(checkpoint)
    settings = {
        key: value
        for key, value in saved.pop('cfg_options', {}).items()
        if key not in _NOT_KEPT and not any(_is_within(key, other) for other in replaced)
    }
    kept = {
        name: value
        for name, value in saved.items()
        if name in Train.options() and name not in {*replaced, *_NOT_KEPT}
    }
    _refuse_code(kept.get('config'), settings)
    if not kept and not settings:
        return options, []
    options = replace(options, **kept, cfg_options=settings | own_settings)
    return options, [f'Kept from the start of the run: {_as_typed(kept, settings)}']


def _absolute(path: str) -> str:
    return os.path.abspath(path) if os.path.exists(path) else path  # It may be a name or a URL.


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, one value to a key. A dict whose own keys have dots is one value."""
    dotted: dict[str, Any] = {}
    for key, value in settings.items():
        if value and isinstance(value, Mapping) and not any('.' in str(name) for name in value):
            dotted |= {f'{key}.{name}': inner for name, inner in _dotted(value).items()}
        else:
            dotted[str(key)] = value
    return dotted


def _is_within(key: str, other: str) -> bool:
    return key == other or key.startswith(f'{other.removesuffix("._delete_")}.')


def _refuse_code(config: str | None, settings: Mapping[str, Any]) -> None:
    """A config is a program, and so are some settings. A checkpoint must not choose what runs."""
    why = 'What could name code to run is never taken from a checkpoint, so'
    shipped = {name for path in shipped_configs() for name in (path, Path(path).name)}
    is_shipped = config in RECIPES or str(config).removesuffix('.py') in shipped
    is_stock = re.fullmatch(r'mmdet::[\w-]+/[\w.-]+', str(config))
    if config is not None and (os.path.isfile(config) or not (is_shipped or is_stock)):
        raise UserError(f'The run began with the config {config!r}. {why} name it again.')
    unsafe = {key: value for key, value in settings.items() if not _is_inert(key, value)}
    if unsafe:
        raise UserError(f'The run began with {_as_typed({}, unsafe)}. {why} add that again.')


def _is_inert(key: str, value: Any) -> bool:
    """Whether it holds only numbers, single words and the names of registered parts."""
    names = key.split('.')
    if isinstance(value, Mapping):
        return all(_is_inert(f'{key}.{name}', inner) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return all(_is_inert(key, item) for item in value)
    if not isinstance(value, str):
        return True
    if _IMPORTING_KEYS & set(names):
        return False
    if names[-1] in PART_KEYS:
        return _is_registered(value)
    names_weights = key == 'load_from' or key.endswith('init_cfg.checkpoint')  # Opened as data.
    return names_weights or bool(re.fullmatch(r'[\w /-]*', value))


def _is_registered(name: Any) -> bool:
    return isinstance(name, str) and any(name in registry.module_dict for registry in registries())


def _as_typed(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    words = [flags['config']] if 'config' in flags else []
    for name, value in flags.items():
        if name != 'config':
            words += flag_words(name, value)
    if settings:
        words += ['--cfg-options', *(f'{key}={value}' for key, value in settings.items())]
    return shlex.join(words)
