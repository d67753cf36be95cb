"""Putting this package's loops, optimiser wrappers and hooks in place of the stock ones."""

from mmengine import Config
from mmengine.device import get_device

from retina_plugin.config.lookup import dicts_in, type_name
from retina_plugin.engine.fitting.workers import choose_workers

_STAND_INS = {
    'EpochBasedTrainLoop': 'ResumableEpochLoop',
    'IterBasedTrainLoop': 'ResumableIterLoop',
    'OptimWrapper': 'GuardedOptimWrapper',
    'AmpOptimWrapper': 'GuardedAmpOptimWrapper',
    'CheckpointHook': 'SafeCheckpointHook',
    'EMAHook': 'BatchedEMAHook',
}
_HOOKS = {
    'checkpoint': dict(type='SafeCheckpointHook', interval=1),
    'divergence': dict(type='DivergenceHook'),
    'interrupt': dict(type='InterruptHook'),
    'buffers': dict(type='SameBuffersHook'),
    'val_loss': dict(type='ValLossHook'),
    'best_model': dict(type='BestModelHook'),
    'curves': dict(type='CurvesHook'),
    'progress': dict(type='ProgressHook'),
    'counted_prior': dict(type='CountedPriorHook'),
}


def add_safeguards(cfg: Config) -> None:
    """Change a config in place. Parts of the user's own stay, and a hook set to None stays off."""
    hooks = {**_HOOKS, **(cfg.get('default_hooks') or {})}
    cfg.default_hooks = {
        name: hook
        for name, hook in hooks.items()
        # MMEngine accepts None only for the hooks that it adds itself.
        if hook is not None or name not in _HOOKS or name == 'checkpoint'
    }
    if any('Plateau' in type_name(part) for part in dicts_in(cfg.get('param_scheduler'))):
        cfg.default_hooks['plateau'] = dict(type='PlateauHook')
    loop = cfg.get('train_cfg')
    wrapper = cfg.get('optim_wrapper')
    checkpoint = cfg.default_hooks['checkpoint']
    if checkpoint:
        checkpoint.setdefault('type', 'CheckpointHook')
    if loop and 'type' not in loop:
        loop.type = 'EpochBasedTrainLoop' if loop.pop('by_epoch') else 'IterBasedTrainLoop'
    if loop and 'max_iters' in loop and checkpoint and checkpoint.get('by_epoch', True):
        # Such a run is one long epoch, so it would save nothing until its end.
        checkpoint.update(by_epoch=False, interval=loop.get('val_interval', 1000))
    if wrapper and 'optimizer' in wrapper:
        wrapper.setdefault('type', 'OptimWrapper')
        optimizer = wrapper.optimizer
        fusable = type_name(optimizer) in ('SGD', 'Adam', 'AdamW')
        if get_device() in ('cuda', 'cpu') and fusable and not optimizer.get('foreach'):
            optimizer.setdefault('fused', True)  # Faster, and skips a bad step with no host sync.
    choose_workers(cfg)
    for part in (loop, wrapper, checkpoint, *(cfg.get('custom_hooks') or ())):
        if isinstance(part, dict) and type_name(part) in _STAND_INS:
            part['type'] = _STAND_INS[type_name(part)]
