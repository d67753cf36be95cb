"""Carrying a plateau scheduler's falls into a resumed run that has another length or rate.

Other schedules can be worked out again from the step. This one depends on past scores.
"""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from retina_plugin.compat.training import take_up_plateau

_FALLS = 'plateau_falls'  # In the message hub: what each group's rate has been multiplied by.


@HOOKS.register_module()
class PlateauHook(Hook):
    """Notes how far validations have lowered the learning rates."""

    priority = 'LOWEST'  # The scheduler has had its turn.

    def __init__(self) -> None:
        self._rates_before: list[float] = []

    def before_val_epoch(self, runner: Runner) -> None:
        self._rates_before = [group['lr'] for group in _groups(runner)]

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        falls = runner.message_hub.get_info(_FALLS) or [1.0] * len(self._rates_before)
        falls = [
            fall * (group['lr'] / before) if before else fall
            for fall, group, before in zip(falls, _groups(runner), self._rates_before)
        ]
        runner.message_hub.update_info(_FALLS, falls)


def is_plateau(scheduler: Any) -> bool:
    return getattr(scheduler, 'need_val_args', False)


def restore_plateaus(runner: Runner, checkpoint: Mapping[str, Any]) -> None:
    """Give fresh plateau schedulers the saved ones' counts, and lower the rates as those had."""
    schedulers = list(filter(is_plateau, runner.param_schedulers or ()))
    states = [state for state in checkpoint.get('param_schedulers', ()) if 'rule_worse' in state]
    if not schedulers or len(schedulers) != len(states):
        return
    for scheduler, state in zip(schedulers, states):
        take_up_plateau(scheduler, state)
    notes = checkpoint.get('message_hub', {}).get('runtime_info', {})
    for group, fall in zip(_groups(runner), notes.get(_FALLS, ())):
        group['lr'] *= fall


def _groups(runner: Runner) -> list[dict[str, Any]]:
    return getattr(runner.optim_wrapper, 'param_groups', [])  # A run that only scores has none.
