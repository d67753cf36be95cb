"""Fitting the learning rate and the schedule to the run that has been built."""

from typing import Any

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from retina_plugin.config import schedule
from retina_plugin.modelfile.stored_config import plain


def fit_schedule(runner: Runner) -> dict[str, Any]:
    """Fit the schedulers' configs. Gives what the schedule depends on, for checkpoints."""
    per_epoch = len(runner.train_dataloader)
    if runner.param_schedulers is not None:
        written = schedule.as_list(runner.param_schedulers)
        fit_warmup = runner.cfg.get('fit_warmup', False)
        fitted: Any = schedule.fit_to_run(
            written, per_epoch, runner.max_iters, fit_warmup=fit_warmup
        )
        runner.param_schedulers = fitted
        if fitted != written:
            runner.logger.info(f'Schedule fitted to the run: {plain(fitted)}')
    schedulers = plain(runner.param_schedulers)
    return dict(steps=runner.max_iters, steps_per_epoch=per_epoch, schedule=schedulers)


def scale_rates(runner: Runner, wrapper: OptimWrapper, auto_scale_lr: dict[str, Any]) -> int:
    """Fit the learning rates to the total batch if that is enabled, and give that batch."""
    per_rank = runner.cfg.train_dataloader.get('batch_size', 1)
    accumulated = wrapper._accumulative_counts
    batch = per_rank * runner.world_size * accumulated
    written = wrapper.optimizer.defaults['lr']
    base = auto_scale_lr.get('base_batch_size')
    parts = f'{per_rank} per rank x {runner.world_size} ranks x {accumulated} accumulated'
    message = f'Total batch {batch} ({parts}). Learning rate {written:.4g}'
    if auto_scale_lr.get('enable'):
        factor, rule = schedule.lr_factor(
            wrapper.optimizer, batch, auto_scale_lr['base_batch_size']
        )
        for group in wrapper.param_groups:
            group['lr'] *= factor
        message += (
            f' at batch {base}, scaled to {written * factor:.4g} by the {rule} rule for '
            f'{type(wrapper.optimizer).__name__}.'
        )
    else:
        message += ', as written (--auto-scale-lr fits it to the batch).'
    runner.logger.info(message)

    per_step = per_rank * runner.world_size
    if base and 'max_iters' in runner.cfg.train_cfg and per_step != base:
        epochs = max(1, round(runner.max_iters * base / len(runner.train_dataloader.dataset)))
        runner.logger.warning(
            f'The config counts {runner.max_iters} steps of {base} images, but a step here has '
            f'{per_step}. To train on as many images, add --epochs {epochs}'
        )
    return batch
