"""Fitting a recipe's learning rate and schedule to the run at hand."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from retina_plugin.config.lookup import type_name

Scheduler = dict[str, Any]

_TIMES = ('begin', 'end', 'T_max', 'step_size', 'total_steps', 'milestones', 'periods')
_WARMUPS = ('LinearLR', 'ConstantLR', 'QuadraticWarmupLR')
# These act once per tick, so counting in steps in place of epochs would change what they do.
_WHOLE_EPOCHS = ('Exponential', 'ReduceOnPlateau')


def lr_factor(optimizer: Optimizer, batch: int, base_batch: int) -> tuple[float, str]:
    """What to multiply the recipe's rate by for another total batch, and the rule's name.

    Linear for SGD (Goyal et al., 2017). Optimisers that divide by the gradient's size, such as
    Adam, take the square root (Malladi et al., 2022).
    """
    if 'betas' in optimizer.defaults or 'eps' in optimizer.defaults:
        return math.sqrt(batch / base_batch), 'square-root'
    return batch / base_batch, 'linear'


def as_list(schedulers: Any) -> list[Scheduler]:
    """A copy of a config's `param_scheduler`, which may be None, one dict or several."""
    if isinstance(schedulers, dict):
        schedulers = [schedulers]
    return [copy.deepcopy(dict(scheduler)) for scheduler in schedulers or ()]


def _retime(scheduler: Scheduler, change: Callable[[float], float]) -> None:
    for key in _TIMES:
        if isinstance(value := scheduler.get(key), list | tuple):
            scheduler[key] = [change(time) for time in value]
        elif value is not None:
            scheduler[key] = change(value)


def _is_warmup(scheduler: Scheduler) -> bool:
    return (
        type_name(scheduler) in _WARMUPS
        and not scheduler.get('by_epoch', True)
        and scheduler.get('begin', 0) == 0
        and 'end' in scheduler
        and scheduler.get('start_factor', 0) < scheduler.get('end_factor', 1)
    )


def stretch(schedulers: Any, written: int, epochs: int, *, in_steps: bool) -> list[Scheduler]:
    """Keep each event at its share of a run that now lasts `epochs`.

    `written` is the length the schedule was written for: in steps if `in_steps`, else in epochs.
    A warm-up counted in steps keeps its length. Times may come out as fractions of an epoch,
    which `fit_to_run` turns into steps.
    """

    def scaled(time: float) -> float:
        exact = time * epochs / written
        return int(exact) if exact.is_integer() else exact

    result = as_list(schedulers)
    warmup_ends = {scheduler['end'] for scheduler in result if _is_warmup(scheduler)}
    for scheduler in result:
        if _is_warmup(scheduler):
            continue
        begin = scheduler.get('begin')
        _retime(scheduler, scaled)
        if in_steps:
            scheduler.update(by_epoch=True, convert_to_iter_based=True)
        elif not scheduler.get('by_epoch', True) and begin in warmup_ends:
            scheduler['begin'] = begin
    return result


def fit_to_run(
    schedulers: Any, steps_per_epoch: int, steps: int, *, fit_warmup: bool
) -> list[Scheduler]:
    """Make every time a whole number and, if asked, hold warm-up to a tenth of `steps`."""
    result = as_list(schedulers)
    for scheduler in result:
        _make_whole(scheduler, steps_per_epoch)
    for warmup in [scheduler for scheduler in result if _is_warmup(scheduler)]:
        if fit_warmup and warmup['end'] > steps // 10:
            for later in result:
                if not later.get('by_epoch', True) and later.get('begin') == warmup['end']:
                    later['begin'] = steps // 10
            warmup['end'] = steps // 10
        # A one-step LinearLR would lower the rate and never raise it again.
        if warmup['end'] < 2:
            result.remove(warmup)
    for scheduler in result:
        if 'end' in scheduler:
            scheduler['end'] = max(scheduler['end'], scheduler.get('begin', 0) + 1)
    return result


def _make_whole(scheduler: Scheduler, steps_per_epoch: int) -> None:
    times: list[float] = []
    for key in _TIMES:
        value = scheduler.get(key) or 0
        times += value if isinstance(value, list | tuple) else [value]
    if all(isinstance(time, int) for time in times):
        return
    unit = 1
    if scheduler.get('by_epoch', True) and not type_name(scheduler).startswith(_WHOLE_EPOCHS):
        scheduler.pop('convert_to_iter_based', None)
        scheduler['by_epoch'], unit = False, steps_per_epoch
    _retime(scheduler, lambda time: max(1, round(time * unit)) if time else 0)
