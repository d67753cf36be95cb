"""A runner's whole life, for a caller who carries on afterwards."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch.distributed
from mmdet.registry import RUNNERS
from mmdet.utils import setup_cache_size_limit_of_dynamo
from mmengine import Config, dist
from mmengine.device import get_device
from mmengine.runner import Runner

from retina_plugin.compat.device import use_device
from retina_plugin.compat.hub_weights import OTHER_WEIGHTS
from retina_plugin.compat.large_blocks import keeping_freed_memory
from retina_plugin.compat.safe_load import own_downloads
from retina_plugin.engine import launch
from retina_plugin.engine.console import NO_SPACE
from retina_plugin.engine.hooks.divergence import Diverged
from retina_plugin.engine.hooks.interrupt import Interrupted
from retina_plugin.errors import Stopped, UserError
from retina_plugin.files import write_json

DIVERGED = 'diverged.json'  # Beside the log of a run that diverged.


@contextmanager
def running(cfg: Config) -> Iterator[Runner]:
    """Build the runner on the config's `device`, and leave the process group afterwards.

    Raises:
        Stopped: A signal ended training, after a checkpoint was saved.
    """
    cfg.launcher = launch.detect_launcher(cfg.launcher)
    if cfg.launcher != 'none' and ':' in (cfg.get('device') or ''):
        raise UserError(
            f'--device {cfg.device} would put every process on one GPU. Leave it out, and choose '
            'the GPUs with CUDA_VISIBLE_DEVICES.'
        )
    if 'DYNAMO_CACHE_SIZE_LIMIT' in os.environ:
        setup_cache_size_limit_of_dynamo()
    joined_before = torch.distributed.is_initialized()
    try:
        with use_device(cfg.get('device')), own_downloads(OTHER_WEIGHTS), _memory_policy(cfg):
            runner = RUNNERS.build(cfg)
            yield runner
    except Diverged as error:
        if dist.is_main_process():
            write_json(Path(runner.log_dir, DIVERGED), {'step': runner.iter, 'why': str(error)})
        raise
    except Interrupted as stop:
        raise Stopped(stop.status) from None
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        raise UserError(
            f'Could not write {error.filename or f"in {cfg.work_dir}"}: {error.strerror}. Finished '
            'checkpoints are untouched. Free some space, and then add --resume to carry on.'
        ) from error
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


def _memory_policy(cfg: Config) -> AbstractContextManager[None]:
    is_wanted = (cfg.get('env_cfg') or {}).get('keep_memory')
    return keeping_freed_memory() if is_wanted and get_device() == 'cpu' else nullcontext()
