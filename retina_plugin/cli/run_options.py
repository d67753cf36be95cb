"""What `train` and `test` share: stock's flags, and a runner built from them."""

import argparse
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed
from mmdet.registry import RUNNERS
from mmdet.utils import setup_cache_size_limit_of_dynamo
from mmengine import Config, DictAction
from mmengine.runner import Runner

from retina_plugin.cli.options import add_data_options, data_options, positive_int
from retina_plugin.config import flags
from retina_plugin.config.catalog import load_config
from retina_plugin.engine import launch
from retina_plugin.errors import UserError


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags that both commands take."""
    parser.add_argument('--data', metavar='PATH', help="a data set, or 'demo', for the config's")
    add_data_options(parser)
    parser.add_argument('--batch-size', type=positive_int, metavar='N', help='images per rank')
    parser.add_argument(
        '--image-size', type=positive_int, metavar='N', help="the images' longer side, in pixels"
    )
    parser.add_argument('--work-dir', metavar='DIR', help='default: work_dirs/CONFIG')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action=DictAction,
        metavar='KEY=VALUE',
        help='config settings, which win over what other flags derive. Lists: key="[a,b]"',
    )
    parser.add_argument(
        '--launcher',
        choices=('none', 'pytorch', 'slurm', 'mpi'),
        default='none',
        help='what started a distributed job (torchrun is detected)',
    )
    parser.add_argument('--local_rank', '--local-rank', type=int, default=0, help=argparse.SUPPRESS)


def configure(args: argparse.Namespace) -> tuple[Config, str | None]:
    """The config with `--data` and `--launcher` applied, and the data's split to test on."""
    cfg = load_config(args.config)
    cfg.launcher = launch.detect_launcher(args.launcher)
    cfg.setdefault('runner_type', 'RetinaRunner')
    if cfg.get('work_dir') is None:
        cfg.work_dir = os.path.join('work_dirs', Path(cfg.filename).stem)
    source = {**data_options(args), 'split': vars(args).get('split')}
    if args.data is not None:
        return cfg, flags.apply_data(cfg, args.data, **source)
    if given := [name for name, value in source.items() if value is not None]:
        raise UserError(f'--{given[0].replace("_", "-")} needs --data.')
    return cfg, None


def apply_overrides(cfg: Config, args: argparse.Namespace) -> None:
    """Apply `--cfg-options` and `--work-dir`, after the flags that they override."""
    try:
        cfg.merge_from_dict(args.cfg_options or {})
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(f'--cfg-options does not fit the config: {error}') from error
    if args.work_dir is not None:
        cfg.work_dir = args.work_dir


@contextmanager
def running(cfg: Config, args: argparse.Namespace) -> Iterator[Runner]:
    """Build the runner, and leave the process group afterwards."""
    if cfg.launcher != 'none':
        os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    if 'DYNAMO_CACHE_SIZE_LIMIT' in os.environ:
        setup_cache_size_limit_of_dynamo()
    joined_before = torch.distributed.is_initialized()
    try:
        yield RUNNERS.build(cfg)
    except RuntimeError as error:
        if not launch.is_lost_contact(error):
            raise
        detail = re.sub(r'^\[.*?\] ', '', str(error)).partition('\n')[0].partition('. ')[0]
        raise UserError(
            f'Lost contact with another rank ({detail}). Its own output says why. Start the job '
            'again; with --resume, training carries on from its last checkpoint. If rank 0 was '
            'only busy scoring, raise env_cfg.dist_cfg.timeout.'
        ) from error
    if not joined_before and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
