"""Training and testing on MMEngine. Importing registers the runner, its hooks and optimisers."""

from retina_plugin.engine import loops, muon, optim, param_groups, runner
from retina_plugin.engine.hooks import (
    best_model,
    buffers,
    counted_prior,
    curves,
    ema,
    empty,
    teacher,
    val_loss,
)

__all__ = [
    'best_model',
    'buffers',
    'counted_prior',
    'curves',
    'ema',
    'empty',
    'loops',
    'muon',
    'optim',
    'param_groups',
    'runner',
    'teacher',
    'val_loss',
]
