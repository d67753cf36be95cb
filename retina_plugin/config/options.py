"""The options that several commands share."""

import argparse
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from retina_plugin.choices import AUGMENTS
from retina_plugin.data.labels.options import DataOptions
from retina_plugin.errors import UserError
from retina_plugin.options import (
    NAME,
    PATH,
    SWITCH,
    Kind,
    flag,
    one_of,
    option,
    several,
    switch,
    whole,
)
from retina_plugin.runtime.images.input import MIN_TILE, Input, parse_bands


def _plain(value: Any) -> Any:
    """Paths as text and NumPy's integers as Python's, as a config must be written out."""
    if isinstance(value, os.PathLike):
        return os.path.expanduser(value)
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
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
_RESUME = Kind(
    "True, or a checkpoint's path",
    lambda value: value if isinstance(value, bool) else PATH.clean(value),
    dict(nargs='?', const=True, metavar='CHECKPOINT'),
)
_ON_OR_UNSET = replace(SWITCH, parsing=dict(action='store_true', default=None))


def flag_words(name: str, value: Any) -> list[str]:
    """The words that give an option this value on a command line."""
    if value is True:
        return [flag(name)]
    if name == 'bands':
        return [flag(name), ','.join(map(str, value))]
    values = value if isinstance(value, tuple | list) else [value]
    return [word for item in values for word in (flag(name), str(item))]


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
        given = {'data': self.data or (), **self.given(DataOptions)}
        return [word for name, value in given.items() for word in flag_words(name, value)]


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


@dataclass(frozen=True)
class TrainingOptions(Options):
    """How to train."""

    epochs: int | None = option('How long to train. The schedule is stretched to fit.', whole())
    augment: str | None = option(
        'photo never turns images upside down, and aerial does.', one_of(AUGMENTS)
    )
    load_from: str | None = option(
        'Trained weights to start from: a file, a URL or a name such as torchvision-v2. With no '
        'config, their own network is trained.',
        PATH,
    )
    teacher: str | None = option(
        'A more accurate model.pth with the same classes, to learn from as well. It also labels '
        'any --data folder that has only images.',
        PATH,
        metavar='FILE',
    )
    resume: bool | str = option(
        'Carry on from this checkpoint or, given none, from the newest in the work folder. The '
        'run keeps the flags that it began with.',
        _RESUME,
        False,
    )
    seed: int | None = option('Makes a run repeatable. By default, a random one.', whole(0))
    missing_labels: bool = switch(
        "Many objects have no box, so don't train on likely ones as background."
    )
    empty: tuple[str, ...] | None = option(
        'A folder of images with none of the classes in them, to learn from as background.',
        several(PATH, repeated=True),
        metavar='DIR',
    )
    amp: bool | None = option(
        'Train in mixed precision. The shipped configs do so already on a GPU that gains by it.',
        _ON_OR_UNSET,
    )
    no_amp: bool = switch('Train in float32, on any device.')
    tensorboard: bool = switch('Log to TensorBoard as well.')
    auto_scale_lr: bool = switch(
        'Fit the learning rate to the total batch. The shipped configs do so already.'
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.amp and self.no_amp:
            raise UserError('Give --amp or --no-amp, not both.')
        if self.amp is False:  # In a call, `amp=False` can only mean that.
            object.__setattr__(self, 'no_amp', True)
            object.__setattr__(self, 'amp', None)
