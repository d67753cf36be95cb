"""Training and testing on MMEngine: the runner, its hooks, and checkpoints."""

from retina_plugin.engine.checkpoints.hook import SafeCheckpointHook
from retina_plugin.engine.hooks.best_model import BestModelHook
from retina_plugin.engine.hooks.curves import CurvesHook
from retina_plugin.engine.hooks.divergence import DivergenceHook
from retina_plugin.engine.hooks.interrupt import InterruptHook
from retina_plugin.engine.hooks.progress import ProgressHook
from retina_plugin.engine.hooks.val_loss import ValLossHook
from retina_plugin.engine.loops import ResumableEpochLoop, ResumableIterLoop
from retina_plugin.engine.muon import ConvMuon
from retina_plugin.engine.optim import GuardedAmpOptimWrapper, GuardedOptimWrapper
from retina_plugin.engine.param_groups import MergedGroupsConstructor
from retina_plugin.engine.runner import RetinaRunner

__all__ = [
    'BestModelHook',
    'ConvMuon',
    'CurvesHook',
    'DivergenceHook',
    'GuardedAmpOptimWrapper',
    'GuardedOptimWrapper',
    'InterruptHook',
    'MergedGroupsConstructor',
    'ProgressHook',
    'ResumableEpochLoop',
    'ResumableIterLoop',
    'RetinaRunner',
    'SafeCheckpointHook',
    'ValLossHook',
]
