"""A progress bar on the console, in place of MMEngine's line every few steps."""

import logging
import sys
from functools import partial
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm

from retina_plugin.compat.late_scalars import when_read
from retina_plugin.progress import is_watched, progress

_LAYOUT = '{l_bar}{bar}| {n}/{total}, {remaining} left{postfix}'


@HOOKS.register_module()
class ProgressHook(Hook):
    """Counts the whole run's steps while training, and the batches while scoring."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._what = self._loss = ''

    def before_run(self, runner: Runner) -> None:
        for handler in runner.logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.addFilter(self.release)  # A message gets a line of its own.

    def after_run(self, runner: Runner) -> None:
        self.release()

    def after_val(self, runner: Runner) -> None:
        self.release()  # A starting model is scored before the run, with no message to do this.

    def release(self, record: logging.LogRecord | None = None) -> bool:
        """Take the bar off the screen. The next step draws it again."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        return True

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not is_watched(sys.stderr):  # The console has a line for each logged step.
            return
        when_read(runner.message_hub, partial(self._note_loss, runner.message_hub))
        note = f'epoch {runner.epoch + 1}/{runner.max_epochs}, ' if runner.max_epochs > 1 else ''
        self._show('Training', runner.iter + 1, runner.max_iters, note + self._loss)

    def _note_loss(self, hub: Any) -> None:
        """On a GPU, the loss is known as of the log's last line."""
        self._loss = f'loss {hub.get_scalar("train/loss").mean(20):.3f}'

    def after_val_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._show('Validating', batch_idx + 1, len(runner.val_dataloader))

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._show('Scoring', batch_idx + 1, len(runner.test_dataloader))

    def _show(self, what: str, done: int, total: int, note: str = '') -> None:
        if self._bar is None or self._what != what:
            self.release()
            self._what = what
            self._bar = progress(what, total=total, initial=done, leave=False, bar_format=_LAYOUT)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)
