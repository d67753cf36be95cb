"""Finding the checkpoint to resume from, and putting a run back where it was."""

import logging
import warnings
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.logging import print_log
from mmengine.runner import EpochBasedTrainLoop, Runner

from retina_plugin.compat.training import move_to
from retina_plugin.config.input import input_of
from retina_plugin.config.lookup import datasets_of
from retina_plugin.engine.checkpoints.plateau import is_plateau, restore_plateaus
from retina_plugin.engine.checkpoints.settings import saved_extensions
from retina_plugin.engine.data_checks import classes_of
from retina_plugin.engine.extension import RunExtension
from retina_plugin.engine.parts import bare_model, hooks_of
from retina_plugin.engine.validation import forget_scores
from retina_plugin.errors import UserError
from retina_plugin.modelfile.file import trained_input
from retina_plugin.modelfile.migration import open_checkpoint
from retina_plugin.modelfile.weights import classes_in, fit_weights, weights_in
from retina_plugin.options import flag
from retina_plugin.runtime.images.input import READING

Checkpoint = dict[str, Any]


def open_resumable(path: str | Path) -> Checkpoint:
    """Read a checkpoint that training can carry on from.

    Raises:
        UserError: It is damaged or unsafe, or has weights only.
    """
    checkpoint = open_checkpoint(path)
    meta = checkpoint.get('meta')
    if not isinstance(meta, dict) or not {'epoch', 'iter'} <= meta.keys():
        raise UserError(
            f'{path} has no training state to resume. To start a new run from its weights, use '
            f'--load-from {path}'
        )
    return checkpoint


def open_newest(series: Sequence[Sequence[Path]]) -> tuple[str, Checkpoint] | None:
    """The best checkpoint to resume, given each hook's files from the oldest to the newest.

    Raises:
        UserError: There are some, and none opens.
    """
    opened = list(filter(None, map(_open_last, series)))
    if opened:
        return max(opened, key=lambda found: _progress(found[1]))
    if paths := [path for paths in series for path in paths]:
        raise UserError(
            f'Every checkpoint in {paths[0].parent} is damaged. Leave out --resume to start again.'
        )
    return None


def _open_last(paths: Sequence[Path]) -> tuple[str, Checkpoint] | None:
    for path in reversed(paths):
        try:
            return str(path), open_resumable(path)
        except UserError as error:
            print_log(f'Passing over {path.name}: {error}', 'current', logging.WARNING)
    return None


def _progress(checkpoint: Checkpoint) -> tuple[bool, int, int]:
    """Repeating some steps is better than losing the optimiser's state."""
    is_whole = {'optimizer', 'param_schedulers'} <= checkpoint.keys()
    return is_whole, checkpoint['meta']['iter'], checkpoint['meta']['epoch']


def require_same_options(runner: Runner, checkpoint: Checkpoint, source: str) -> None:
    """Raise a UserError if the run lacks an option that it was started with.

    `retina train` keeps a run's flags, but an older checkpoint does not hold them, and a rank on
    another machine may not see the file in time. All ranks must call it.
    """
    given = all_gather_object(set(getattr(runner, 'flags', None) or ()))
    if checkpoint['meta'].get('flags') and (unseen := sorted(given[0] - set.intersection(*given))):
        raise UserError(
            f'Not every machine can read {source}, so repeat all the flags that the run began '
            f'with, such as {flag(unseen[0])}.'
        )
    cfg = runner.cfg
    then = trained_input(checkpoint)
    now = input_of(cfg)
    if then.size and not now.size:
        raise UserError(f'{source} was trained with --image-size {then.size}. Add it.')
    if then.given(READING) != now.given(READING):
        raise UserError(
            f'{source} read its images in another way. Give the same data, --tile and --bands.\n'
            f'  Then: {then.describe()}\n  Now:  {now.describe()}'
        )
    if _misses_labels(checkpoint.get('config') or {}) and not _misses_labels(cfg):
        raise UserError(f'{source} was trained with --missing-labels. Add it.')
    if checkpoint['meta'].get('corrected') and not has_corrections(cfg):
        raise UserError(f'{source} was trained with --corrections. Add it.')
    present = {hook.flag for hook in hooks_of(runner, RunExtension)}
    for needed in saved_extensions(checkpoint):
        if needed not in present:
            raise UserError(f'{source} was trained with {needed}. Add it.')


def has_corrections(cfg: Any) -> bool:
    return any(dataset.get('corrections') for dataset in datasets_of(cfg, 'train'))


def _misses_labels(config: Any) -> bool:
    return config.get('model', {}).get('bbox_head', {}).get('ignore_background_above') is not None


def restore(runner: Runner, checkpoint: Checkpoint, source: str, plan: dict[str, Any]) -> None:
    """Load weights, optimiser, schedule and position. The config in the file is never run.

    If the run was saved under another `plan` (length, batch, rate or schedule), it takes up the
    present schedule at the same epoch.
    """
    model = bare_model(runner)
    meta = checkpoint['meta']
    old = classes_in(checkpoint)
    new = classes_of(runner.train_dataloader.dataset)
    if old and old != new:
        raise UserError(
            f'{source} was trained on other classes ({", ".join(old[:8])}), so it cannot be '
            f'resumed on this data. To fine-tune it, use --load-from {source}'
        )
    checkpoint['state_dict'] = weights_in(checkpoint, source)
    fit_weights(model, checkpoint['state_dict'], new, new).require_whole(source)
    forget_scores(runner, checkpoint)
    averaged = checkpoint.get('ema_state_dict')
    raw = {name.removeprefix('module.'): value for name, value in (averaged or {}).items()}
    runner.call_hook('after_load_checkpoint', checkpoint=checkpoint)
    # With EMA the trained weights are in `ema_state_dict`, whether or not this run uses EMA.
    model.load_state_dict({**checkpoint['state_dict'], **raw}, strict=False)

    loop = runner.train_loop
    saved_plan = meta.get('plan') or {}
    move_to(loop, epoch=meta['epoch'], step=meta['iter'])
    unchanged = saved_plan == plan and {'optimizer', 'param_schedulers'} <= checkpoint.keys()
    if isinstance(loop, EpochBasedTrainLoop):
        before = saved_plan.get('steps_per_epoch')
        now = plan['steps_per_epoch']
        move_to(loop, step=loop.iter * now // before if before else loop.epoch * now)
    if 'optimizer' in checkpoint:
        _restore_optimizer(runner, checkpoint['optimizer'], source, keep_rates=unchanged)
    else:
        runner.logger.warning(f'{source} has no optimiser state, so the optimiser starts afresh.')
    if unchanged:
        for scheduler, state in zip(runner.param_schedulers or (), checkpoint['param_schedulers']):
            scheduler.load_state_dict(state)
    else:
        runner.logger.warning(
            'The length, batch, learning rate or schedule is not the one in the checkpoint. '
            'The run takes up the present schedule from here.'
        )
        _fast_forward(runner)
        restore_plateaus(runner, checkpoint)
    for key, value in checkpoint.get('message_hub', {}).get('runtime_info', {}).items():
        if key not in runner.message_hub.runtime_info:
            runner.message_hub.update_info(key, value)
    runner.logger.info(f'Resumed from {source} at step {loop.iter} of {loop.max_iters}.')


def _restore_optimizer(runner: Runner, state: Checkpoint, source: str, keep_rates: bool) -> None:
    present = runner.optim_wrapper.state_dict()['param_groups']
    saved = state['param_groups']
    if list(map(_kind_of, saved)) != list(map(_kind_of, present)):
        raise UserError(
            f'{source} was trained with another optimiser. Resume with the same config, or start a '
            f'new run from its weights with --load-from {source}'
        )
    if not keep_rates:
        state['param_groups'] = present
        state.pop('base_param_settings', None)
    runner.optim_wrapper.load_state_dict(state)


def _kind_of(group: dict[str, Any]) -> tuple[list[int], bool]:
    return group['params'], 'betas' in group


def _fast_forward(runner: Runner) -> None:
    """Step fresh schedulers to the run's position."""
    schedulers = list(filterfalse(is_plateau, runner.param_schedulers or ()))
    schedulers.sort(key=lambda scheduler: scheduler.by_epoch)
    per_epoch = len(runner.train_dataloader)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # They warn when stepped ahead of the optimiser.
        for step in range(1, runner.iter + 1):
            ends_epoch = step % per_epoch == 0 and step // per_epoch <= runner.epoch
            for scheduler in schedulers:
                if ends_epoch or not scheduler.by_epoch:
                    scheduler.step()
