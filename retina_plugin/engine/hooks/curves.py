"""The run's loss and AP over time, as `history.json` and `curves.png`."""

from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from retina_plugin.compat.late_scalars import catch_up, when_read
from retina_plugin.errors import UserError
from retina_plugin.evaluation.headline import flat_metrics, metric_named
from retina_plugin.evaluation.plots import save_figure
from retina_plugin.files import write_json
from retina_plugin.outputs import CURVES

History = dict[str, list[dict[str, float]]]
_POINTS = 200  # On the training curve, however long the run is.


@HOOKS.register_module()
class CurvesHook(Hook):
    """Rewrites both files after each validation. Checkpoints carry the history across a resume."""

    priority = 'LOW'

    def __init__(self) -> None:
        self._history: History | None = None
        self._drawn_at: int | None = None
        self._chart: Chart | None = None

    @master_only
    def before_train(self, runner: Runner) -> None:
        self._history = runner.message_hub.get_info('curves') or {'train': [], 'val': []}
        runner.message_hub.update_info('curves', self._history)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        window = max(1, runner.max_iters // _POINTS)
        if self._history is not None and self.every_n_train_iters(runner, window):
            hub = runner.message_hub
            when_read(hub, partial(_add_point, self._history, hub, runner.iter + 1, window))

    def before_save_checkpoint(self, runner: Runner, checkpoint: Any) -> None:
        catch_up(runner.message_hub)

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if self._history is not None:
            point = {'epoch': runner.epoch, 'step': runner.iter, **flat_metrics(metrics)}
            self._history['val'].append(point)
            self._write(runner, self._history)

    def after_train(self, runner: Runner) -> None:
        if self._history is not None and self._drawn_at != runner.iter:
            self._write(runner, self._history)
        self._history = None

    def _write(self, runner: Runner, history: History) -> None:
        self._drawn_at = runner.iter
        catch_up(runner.message_hub)
        self._chart = self._chart or Chart()
        self._chart.update(history)
        try:
            write_json(Path(runner.work_dir, 'history.json'), history)
            save_figure(self._chart.figure, Path(runner.work_dir, CURVES), dpi=100)
        except UserError as error:  # On Windows, looking at the plot can lock it.
            runner.logger.warning(f'{error} Training carries on.')


def _add_point(history: History, hub: Any, step: int, window: int) -> None:
    history['train'].append(
        {'step': step, 'loss': float(hub.get_scalar('train/loss').mean(window))}
    )


class Chart:
    """Loss on the left and AP on the right, against the step.

    One figure serves a whole run, because a discarded one holds megabytes until Python next
    collects its oldest garbage.
    """

    def __init__(self) -> None:
        self.figure = Figure(figsize=(10, 4))
        self.figure.subplots_adjust(left=0.07, right=0.98, bottom=0.13, top=0.92)
        self._loss, self._ap = self.figure.subplots(1, 2, sharex=True)
        self._loss.set(title='Loss', xlabel='step')
        self._ap.set(title='Validation AP', xlabel='step', ylim=(0, 1))
        self._ap.yaxis.set_major_formatter(PercentFormatter(xmax=1, symbol=None))
        self._lines: dict[str, Line2D] = {}

    def update(self, history: History) -> None:
        """Show this history."""
        for axes, part, key, label in (
            (self._loss, 'train', 'loss', 'training'),
            (self._loss, 'val', 'val_loss', 'validation'),
            (self._ap, 'val', 'bbox_mAP', 'AP'),
            (self._ap, 'val', 'bbox_mAP_50', 'AP50'),
            (self._ap, 'val', 'mAP', 'VOC mAP'),
        ):
            points = [(point['step'], metric_named(point, key)) for point in history[part]]
            points = [point for point in points if point[1] is not None]
            if points and key not in self._lines:
                marker = 'o' if part == 'val' else ''
                (self._lines[key],) = axes.plot([], [], marker=marker, ms=4, label=label)
                axes.legend()
                axes.grid(alpha=0.3)
            if points:
                self._lines[key].set_data(*zip(*points))
        self._loss.relim()
        self._loss.autoscale()
        self._loss.set_ylim(bottom=0)
