"""Checks on tensors that don't make a GPU wait."""

import torch
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.ops.fast.paths import takes_gpu_path


def require(condition: Tensor, message: str) -> None:
    """Fail with `message` unless every element holds: at once on a CPU, later on a GPU."""
    if takes_gpu_path(condition.device):
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise UserError(message)
