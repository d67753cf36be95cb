"""Training and testing on MMEngine: the runner, its hooks, checkpoints, and flags as config."""

from retina_plugin.engine.best_model import BestModelHook
from retina_plugin.engine.checkpoint_hook import SafeCheckpointHook
from retina_plugin.engine.curves import CurvesHook
from retina_plugin.engine.divergence import DivergenceHook
from retina_plugin.engine.interrupt import InterruptHook
from retina_plugin.engine.loops import ResumableEpochLoop, ResumableIterLoop
from retina_plugin.engine.optim import GuardedAmpOptimWrapper, GuardedOptimWrapper
from retina_plugin.engine.param_groups import MergedGroupsConstructor
from retina_plugin.engine.runner import RetinaRunner
from retina_plugin.engine.val_loss import ValLossHook

__all__ = [
    'BestModelHook',
    'CurvesHook',
    'DivergenceHook',
    'GuardedAmpOptimWrapper',
    'GuardedOptimWrapper',
    'InterruptHook',
    'MergedGroupsConstructor',
    'ResumableEpochLoop',
    'ResumableIterLoop',
    'RetinaRunner',
    'SafeCheckpointHook',
    'ValLossHook',
]
