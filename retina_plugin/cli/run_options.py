"""The flags that `train` and `test` share, and how flags become a call's keywords."""

import argparse
import os
from contextlib import AbstractContextManager
from typing import Any

from mmengine import Config, DictAction
from mmengine.runner import Runner

from retina_plugin.cli.options import (
    add_data_options,
    add_reading_options,
    data_options,
    positive_int,
)
from retina_plugin.config import flags, overrides
from retina_plugin.config.catalog import load_config
from retina_plugin.config.options import LAUNCHERS, Options
from retina_plugin.engine import running as engine


def add_data_flags(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Add `--data` and the flags that say how to read it."""
    parser.add_argument(
        '--data',
        action='append',
        required=required,
        metavar='PATH',
        help="a folder, an annotation file or 'demo'. Repeat it to join data sets",
    )
    add_data_options(parser)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that both commands take."""
    add = parser.add_argument
    add_data_flags(parser)
    add('--work-dir', metavar='DIR', help='where the results go (default: in work_dirs)')
    add('--batch-size', type=positive_int, metavar='N', help='images a step, for each process')
    add('--image-size', type=positive_int, metavar='N', help="the images' longer side, in pixels")
    add_reading_options(parser)
    add('--device', help='cpu, cuda, cuda:N or mps (default: an NVIDIA GPU if there is one)')
    add(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        metavar='KEY=VALUE',
        help='config settings, which win over what other flags derive. Lists: key="[a,b]"',
    )
    add(
        '--launcher',
        choices=LAUNCHERS,
        default='none',
        help='what started a distributed job (torchrun is detected)',
    )
    add('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags as the API's keywords. The local rank goes where MMEngine looks for it."""
    if args.launcher != 'none':
        os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    given = {name: value for name, value in vars(args).items() if name != 'local_rank'}
    return {name: value for name, value in given.items() if value is not None}


# The steps of release 0.1, for scripts that call them. The commands go through `api`.


def configure(args: argparse.Namespace) -> tuple[Config, str | None]:
    """The config with `--data` and `--launcher` applied, and the data's split to test on."""
    options, cfg = Options.of(vars(args), data_options(args)), load_config(args.config)
    flags.apply_run(cfg, options.launcher)
    reading = options.data_options.given()
    split = options.data and flags.apply_data(cfg, options.data, split=options.split, **reading)
    return cfg, split or None


def apply_overrides(cfg: Config, args: argparse.Namespace) -> None:
    """Apply `--cfg-options` and `--work-dir`."""
    overrides.apply_overrides(cfg, args.cfg_options or {})
    cfg.work_dir = args.work_dir or cfg.work_dir


def running(cfg: Config, args: argparse.Namespace) -> AbstractContextManager[Runner]:
    """Build the runner, and leave the process group afterwards."""
    keywords(args)
    return engine.running(cfg)
