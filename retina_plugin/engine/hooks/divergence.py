"""Stopping a run whose loss is no longer finite, and saying why."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook, LoggerHook
from mmengine.runner import Runner
from torch import Tensor

from retina_plugin.engine.optim import not_finite, on_any_rank
from retina_plugin.engine.parts import hooks_of
from retina_plugin.errors import UserError
from retina_plugin.ops.fast.paths import takes_gpu_path


class Diverged(UserError):
    """Training met a non-finite loss, gradient or weight."""


@dataclass
class _Step:
    """Holds copies, not samples: a tensor from a loader's worker keeps a file descriptor open."""

    number: int
    halted: Tensor
    losses: dict[str, Tensor]
    images: list[str]
    boxes: list[Tensor | None]
    lr: float


@HOOKS.register_module()
class DivergenceHook(Hook):
    """Raises `Diverged` on all ranks once `GuardedOptimWrapper` has halted.

    Args:
        interval: Steps between looks at the flag. By default 1 on a CPU and the logging interval
            on a GPU, where a look makes the host wait. It also looks before every save and
            validation.
    """

    priority = 'HIGH'

    def __init__(self, interval: int | None = None) -> None:
        self.interval = interval
        self._steps: list[_Step] = []

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        losses = {name: value.detach() for name, value in outputs.items() if 'loss' in name}
        halted = getattr(runner.optim_wrapper, 'halted', None)
        if halted is None:  # Another wrapper has already updated, but nothing need be saved.
            halted = on_any_rank(not_finite(losses['loss']))
        lr = max(max(rates) for rates in runner.optim_wrapper.get_lr().values())
        samples = data_batch['data_samples']
        images = [str(sample.get('img_path')) for sample in samples]
        boxes = [*map(_boxes, samples)]
        self._steps.append(_Step(runner.iter + 1, halted, losses, images, boxes, lr))
        if self.interval is None:
            logged = [hook.interval for hook in hooks_of(runner, LoggerHook)]
            self.interval = min(logged, default=50) if takes_gpu_path(halted.device) else 1
        if self.every_n_inner_iters(batch_idx, self.interval):
            self.check(runner)

    def after_train_epoch(self, runner: Runner) -> None:
        self.check(runner)

    def before_val(self, runner: Runner) -> None:
        self.check(runner)

    def check(self, runner: Runner) -> None:
        """Raise if any step since the last look was not finite. All ranks must call it."""
        steps, self._steps = self._steps, []
        flags = torch.stack([step.halted for step in steps]).tolist() if steps else []
        if any(flags):
            raise Diverged(_explain(runner, steps[flags.index(1)]))


def _boxes(sample: Any) -> Tensor | None:
    return get_box_tensor(sample.gt_instances.bboxes).clone() if 'gt_instances' in sample else None


def _has_bad_box(boxes: Tensor | None) -> bool:
    if boxes is None:
        return False
    return not bool(boxes.isfinite().all() and (boxes[:, 2:] > boxes[:, :2]).all())


def _explain(runner: Runner, step: _Step) -> str:
    values = {name: float(value) for name, value in step.losses.items()}
    mine = dict(
        losses=[f'{name} is {value}' for name, value in values.items() if not math.isfinite(value)],
        images=step.images,
        bad_boxes=[image for image, boxes in zip(step.images, step.boxes) if _has_bad_box(boxes)],
    )
    ranks = all_gather_object(mine)
    guilty = [rank for rank in ranks if rank['losses']] or ranks
    what = ', '.join(guilty[0]['losses']) or 'the loss is finite but its gradient is not'
    if bad_boxes := [path for rank in guilty for path in rank['bad_boxes']]:
        cause = f'a box with no area or a non-finite corner in {bad_boxes[0]}. Run `retina check`.'
    elif step.number == 1:
        cause = 'the starting weights, the input or a loss setting, as nothing was trained yet.'
    else:
        cause = (
            f'a learning rate ({step.lr:.3g}) that is too high. Lower optim_wrapper.optimizer.lr, '
            'or set optim_wrapper.clip_grad.max_norm=35, with --cfg-options.'
        )
    if getattr(runner.optim_wrapper, 'cast_dtype', None) == torch.float16:
        cause += ' Activations can also overflow float16: try --no-amp, or --amp with '
        cause += '--cfg-options optim_wrapper.dtype=bfloat16.'
    images = ', '.join(path for rank in guilty for path in rank['images'])
    return (
        f'Training diverged at step {step.number} (epoch {runner.epoch + 1}): {what}.\n'
        f'Images: {images}\nLikely cause: {cause}\n'
        'Nothing from that step on was saved, and earlier checkpoints are untouched.'
    )
