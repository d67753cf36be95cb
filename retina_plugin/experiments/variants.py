"""Expanding a config and a sweep into the configs to compare."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine import Config

from retina_plugin.config.build import build_config
from retina_plugin.config.catalog import load_config
from retina_plugin.config.options import Options
from retina_plugin.config.overrides import apply_overrides
from retina_plugin.errors import UserError

Sweep = Mapping[str, Mapping[str, Any]]  # Row name -> dotted config key -> value.


@dataclass(frozen=True)
class Setup:
    """What every variant shares. None leaves the config's own value."""

    data: str | list[str] | None = None
    data_options: Mapping[str, Any] = field(default_factory=dict)
    split: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    image_size: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None


@dataclass(frozen=True)
class Variant:
    """One row of a comparison."""

    name: str
    cfg: Config


def read_sweep(name: str) -> Sweep:
    """The `sweep` that a config defines, to use on another."""
    sweep = load_config(name).get('sweep')
    if not sweep:
        raise UserError(f'{name} defines no `sweep`: a dict from row names to config settings.')
    return sweep


def grid(values: Mapping[str, Any]) -> Sweep:
    """Every combination of the values listed under each key."""
    choices = [each if isinstance(each, list | tuple) else [each] for each in values.values()]
    rows = (dict(zip(values, combination)) for combination in itertools.product(*choices))
    # A key's last part names it, unless two end alike.
    short = {key: key.rpartition('.')[2] for key in values}
    short = short if len(set(short.values())) == len(short) else {key: key for key in values}
    return {', '.join(f'{short[key]}={value}' for key, value in row.items()): row for row in rows}


def expand(
    config: str, setup: Setup, sweep: Sweep | None, values: Mapping[str, Any]
) -> list[Variant]:
    """A variant for each row of `sweep` (by default the config's own) and of the grid of `values`.

    In both, the key `image_size` acts like `--image-size`.
    """
    base = load_config(config)
    own = base.pop('sweep', None)
    variants = []
    for (row, settings), (cell, more) in itertools.product(
        (sweep or own or {'': {}}).items(), grid(values).items()
    ):
        name = ', '.join(part for part in (row, cell) if part)
        cfg = _configured(copy.deepcopy(base), setup, {**setup.overrides, **settings, **more})
        variants.append(Variant(Path(base.filename).stem + (f': {name}' if name else ''), cfg))
    return variants


def _configured(cfg: Config, setup: Setup, settings: dict[str, Any]) -> Config:
    """What `retina train` would train, given these settings as `--cfg-options`."""
    size = settings.pop('image_size', setup.image_size)
    # A whole pipeline counts as written in the config, so that `image_size` scales it too.
    apply_overrides(
        cfg, {key: settings.pop(key) for key in [*settings] if key.endswith('pipeline')}
    )
    keywords = {**vars(setup), 'image_size': size, 'cfg_options': settings}
    return build_config(Options.of(keywords, setup.data_options), cfg)
