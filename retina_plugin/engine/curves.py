"""The run's loss and AP over time, as `history.json` and `curves.png`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from retina_plugin.engine.best_model import flat_metrics
from retina_plugin.files import atomic_write, write_json

History = dict[str, list[dict[str, float]]]
_POINTS = 200  # On the training curve, however long the run is.


@HOOKS.register_module()
class CurvesHook(Hook):
    """Rewrites both files after each validation. Checkpoints carry the history across a resume."""

    priority = 'LOW'

    def __init__(self) -> None:
        self._history: History | None = None
        self._drawn_at: int | None = None

    @master_only
    def before_train(self, runner: Runner) -> None:
        self._history = runner.message_hub.get_info('curves') or {'train': [], 'val': []}
        runner.message_hub.update_info('curves', self._history)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        window = max(1, runner.max_iters // _POINTS)
        if self._history is not None and self.every_n_train_iters(runner, window):
            loss = runner.message_hub.get_scalar('train/loss').mean(window)
            self._history['train'].append({'step': runner.iter + 1, 'loss': float(loss)})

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
        write_json(Path(runner.work_dir, 'history.json'), history)
        with atomic_write(Path(runner.work_dir, 'curves.png')) as file:
            draw(history).savefig(file, format='png', dpi=100)


def draw(history: History) -> Figure:
    """Loss on the left and AP on the right, against the step."""
    figure = Figure(figsize=(10, 4))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.13, top=0.92)
    loss, ap = figure.subplots(1, 2, sharex=True)
    for axes, part, key, label in (
        (loss, 'train', 'loss', 'training'),
        (loss, 'val', 'val_loss', 'validation'),
        (ap, 'val', 'coco/bbox_mAP', 'AP'),
        (ap, 'val', 'coco/bbox_mAP_50', 'AP50'),
        (ap, 'val', 'pascal_voc/mAP', 'VOC mAP'),
    ):
        if points := [(point['step'], point[key]) for point in history[part] if key in point]:
            axes.plot(*zip(*points), marker='o' if part == 'val' else '', ms=4, label=label)
            axes.legend()
    loss.set(title='Loss', xlabel='step', ylim=(0, None))
    ap.set(title='Validation AP', xlabel='step', ylim=(0, 1))
    for axes in (loss, ap):
        axes.grid(alpha=0.3)
    return figure
