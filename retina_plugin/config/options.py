"""The options that several commands share."""

import argparse
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.options import NAME, PATH, Kind, flag, one_of, option, several, whole
from retina_plugin.runtime.images.input import MIN_TILE, Input, parse_bands


def _plain(value: Any) -> Any:
    """Paths as text and NumPy's integers as Python's, as a config must be written out."""
    if isinstance(value, os.PathLike):
        return os.path.expanduser(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return int(value) if is_integer else value


class _Settings(argparse.Action):
    """MMEngine's reading of KEY=VALUE words, imported only if there are any."""

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        from mmengine import DictAction

        DictAction(self.option_strings, self.dest)(*arguments, **keywords)


SETTINGS = Kind(
    "a dict, such as {'train_cfg.val_interval': 2}",
    lambda settings: _plain({**settings}),
    dict(nargs='+', action=_Settings, metavar='KEY=VALUE'),
)
DATA = several(PATH, repeated=True)


@dataclass(frozen=True)
class Data(DataOptions):
    """Where the data is."""

    data: tuple[str, ...] | None = option(
        "A folder, an annotation file or 'demo'. Several data sets are joined.", DATA
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data and (needing := [*self.given(DataOptions)]):
            raise UserError(f'{flag(needing[0])} needs --data.')

    def data_flags(self) -> list[str]:
        """The words that name this data on a command line."""
        words: list[str] = []
        for name, value in {'data': self.data or (), **self.given(DataOptions)}.items():
            for each in value if isinstance(value, tuple) else [value]:
                words += [flag(name)] if each is True else [flag(name), each]
        return words


@dataclass(frozen=True)
class Options(Data):
    """How to run. An option that is left out leaves the config as it is written."""

    config: str | None = option('The config of a checkpoint that holds none.', PATH)
    work_dir: str | None = option('Where the results go. By default, in work_dirs.', PATH)
    batch_size: int | None = option('Images a step, for each process.', whole())
    image_size: int | None = option("The images' longer side, in pixels.", whole())
    tile: int | None = option(
        'Look at squares of this many pixels. By default, as the model was trained.',
        whole(MIN_TILE),
    )
    bands: tuple[int, ...] | None = option(
        'The bands of a multi-band image that are red, green and blue, counted from 1.',
        Kind('band numbers', parse_bands, dict(metavar='R,G,B')),
    )
    device: str | None = option(
        'cpu, cuda, cuda:N or mps. By default, an NVIDIA GPU if there is one.', NAME
    )
    cfg_options: Mapping[str, Any] = option(
        'Config settings by dotted key, which win over other options. Lists: key="[a,b]"',
        SETTINGS,
        {},
    )
    launcher: str = option(
        'What started a distributed job. torchrun is detected.',
        one_of(('none', 'pytorch', 'slurm', 'mpi')),
        'none',
    )
    local_rank: int = option(
        argparse.SUPPRESS, whole(0), 0, flags=('--local-rank', '--local_rank'), in_python=False
    )

    @property
    def input(self) -> Input:
        """What these options ask of the model's input."""
        return Input(self.tile, self.bands, size=self.image_size)
