"""How many processes read images for a GPU."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

from mmengine import Config
from mmengine.device import get_device

_MOST_WORKERS = 8  # Each holds batches in memory, and this many should feed any card.
_QUOTA_FILE = Path('/sys/fs/cgroup/cpu.max')  # As `docker run --cpus` sets it.
_RANKS_HERE = ('LOCAL_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_SIZE', 'SLURM_NTASKS_PER_NODE')


def choose_workers(cfg: Config) -> None:
    """Set each `num_workers` that is open. On a CPU none is changed, as its cores train."""
    can_fork = sys.platform == 'linux'  # Elsewhere a worker runs the user's script again.
    if get_device() == 'cpu' or not can_fork:
        return
    for name in ('train_dataloader', 'val_dataloader'):
        loader = cfg.get(name)
        if not isinstance(loader, dict):
            continue
        if 'num_workers' not in loader or f'{name}.num_workers' in cfg.get('left_to_card', ()):
            loader.update(num_workers=workers_for_card(), persistent_workers=True)


def workers_for_card() -> int:
    """One for each of this rank's cores, less the one that drives the card."""
    return max(1, min(_cores_of_rank() - 1, _MOST_WORKERS))


def _cores_of_rank() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # There is no such file, or it says 'max'.
        quota, period = _QUOTA_FILE.read_text('ascii').split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    counts = [os.environ.get(name, '') for name in _RANKS_HERE]
    ranks = next((int(count) for count in counts if count.isdecimal()), 1)
    per_task = os.environ.get('SLURM_CPUS_PER_TASK', '')
    if per_task.isdecimal() and 'LOCAL_WORLD_SIZE' not in os.environ:  # Each task is one rank.
        return min(cores, int(per_task))
    return cores // ranks
