"""The rows of a comparison, from a sweep and a grid."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mmengine import Config

from retina_plugin.config.catalog import load_config
from retina_plugin.errors import UserError, as_user_errors

Sweep = Mapping[str, Mapping[str, Any]]  # Row name -> dotted config key -> value.


@dataclass
class Variant:
    """One row of a comparison. `errors` says why each stage that failed did so."""

    name: str
    cfg: Config = field(default_factory=Config)  # Empty if it could not be loaded.
    checkpoint: str | None = None
    errors: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, stage: str) -> Iterator[None]:
        """Keep an error from ending the comparison."""
        try:
            with as_user_errors():
                yield
        except Exception as error:  # A row runs any detector's code, which can raise anything.
            kind = '' if isinstance(error, UserError) else f'{type(error).__name__}: '
            self.errors[stage] = f'{kind}{error}'


def read_sweep(name: str) -> Sweep:
    """The `sweep` that a config defines, to use on another."""
    sweep = load_config(name).get('sweep')
    if not sweep:
        raise UserError(f'{name} defines no `sweep`: a dict from row names to config settings.')
    return sweep


def _grid(values: Mapping[str, Any]) -> Sweep:
    """Every combination of the values listed under each key."""
    choices = [value if isinstance(value, list | tuple) else [value] for value in values.values()]
    rows = (dict(zip(values, combination)) for combination in itertools.product(*choices))
    # A key's last part names it, unless two end alike.
    short = {key: key.rpartition('.')[2] for key in values}
    short = short if len(set(short.values())) == len(short) else {key: key for key in values}
    return {', '.join(f'{short[key]}={value}' for key, value in row.items()): row for row in rows}


def rows_of(sweep: Sweep | None, grid: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and settings of each row of `sweep`, with each combination of `grid`'s values."""
    for row, cell in itertools.product((sweep or {'': {}}).items(), _grid(grid).items()):
        yield ', '.join(filter(None, (row[0], cell[0]))), {**row[1], **cell[1]}
