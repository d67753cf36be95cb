"""Joining a distributed job: on CPUs, where MMEngine would call CUDA, and on the right GPU."""

import os
import subprocess
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch.distributed

from retina_plugin.errors import UserError

# Each launcher's names for the rank, the number of ranks and the rank on this node.
_VARIABLES = {
    'pytorch': ('RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    'slurm': ('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
    'mpi': ('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
}
_STARTERS = {'pytorch': 'torchrun or tools/dist_train.sh', 'slurm': 'srun', 'mpi': 'mpirun'}


def detect_launcher(launcher: str) -> str:
    """Notice torchrun: without a launcher, each of its processes would run a job of its own."""
    return 'pytorch' if launcher == 'none' and 'TORCHELASTIC_RUN_ID' in os.environ else launcher


def is_first_rank(launcher: str) -> bool:
    """Whether this process will be rank 0. It can be asked before the job is joined."""
    names = _VARIABLES.get(detect_launcher(launcher))
    return names is None or os.environ.get(names[0], '0') == '0'


def require_launcher(launcher: str) -> None:
    """Raise a UserError if this process wasn't started by that launcher."""
    for name in _VARIABLES.get(launcher, ())[:2]:
        if name not in os.environ:
            raise UserError(
                f'--launcher {launcher} needs {name} in the environment. Start the command with '
                f'{_STARTERS[launcher]}, or leave --launcher out.'
            )


def require_own_gpu(launcher: str) -> None:
    """Make sure that this rank's number on its machine, which MMEngine uses, names a GPU.

    Raises:
        UserError: This machine runs more ranks than it has GPUs.
    """
    if launcher == 'slurm' and torch.cuda.device_count() == 1:
        os.environ['SLURM_LOCALID'] = '0'  # With --gpus-per-task, each sees its own card as card 0.
    local_rank = int(os.environ.get(_VARIABLES[launcher][2], 0))
    if local_rank >= (count := torch.cuda.device_count()):
        raise UserError(
            f'Rank {local_rank} of this machine has no GPU: start at most {count} here.'
        )


def join_on_cpu(launcher: str, dist_cfg: Mapping[str, Any]) -> None:
    """Start a gloo process group from the launcher's environment."""
    for ours, theirs in zip(_VARIABLES['pytorch'], _VARIABLES[launcher]):
        os.environ[ours] = os.environ.get(theirs, '0')
    if dist_cfg.get('port'):
        os.environ['MASTER_PORT'] = str(dist_cfg['port'])
    os.environ.setdefault('MASTER_PORT', '29500')
    if 'MASTER_ADDR' not in os.environ:
        if launcher != 'slurm':
            raise UserError("Set MASTER_ADDR to the address of rank 0's machine.")
        command = ['scontrol', 'show', 'hostname', os.environ['SLURM_NODELIST']]
        os.environ['MASTER_ADDR'] = subprocess.check_output(command, text=True).split()[0]
    timeout = timedelta(seconds=dist_cfg.get('timeout', 1800))
    torch.distributed.init_process_group('gloo', timeout=timeout)


def is_lost_contact(error: BaseException) -> bool:
    """Whether an error means that another rank died or stopped answering."""
    # Gloo raises plain RuntimeErrors, which give its source file.
    return isinstance(error, torch.distributed.DistError) or 'gloo/transport' in str(error)
