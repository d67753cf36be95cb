"""Averaging all of a model's weights in a few operations, by stock's own formulas."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from mmdet.models.layers import ExpMomentumEMA
from mmdet.registry import HOOKS
from mmengine.hooks import EMAHook
from mmengine.model import ExponentialMovingAverage, MomentumAnnealingEMA, StochasticWeightAverage
from mmengine.runner import Runner
from torch import Tensor

from retina_plugin.models.fast.fallback import overrides, record_methods
from retina_plugin.ops.fast.paths import takes_gpu_path

record_methods(ExponentialMovingAverage)
record_methods(MomentumAnnealingEMA)
record_methods(ExpMomentumEMA)
record_methods(StochasticWeightAverage)


class _Many:
    """Tensors that answer as one to what stock's `avg_func`s ask of a tensor."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)

    def lerp_(self, end: '_Many', weight: float) -> None:
        torch._foreach_lerp_(self.tensors, end.tensors, weight)

    def mul_(self, factor: float) -> '_Many':
        torch._foreach_mul_(self.tensors, factor)
        return self

    def add_(self, other: '_Many', alpha: float) -> None:
        torch._foreach_add_(self.tensors, other.tensors, alpha=alpha)

    def __sub__(self, other: '_Many') -> '_Many':
        return _Many(torch._foreach_sub(self.tensors, other.tensors))


@HOOKS.register_module()
class BatchedEMAHook(EMAHook):
    """`EMAHook`, with its keys and numbers. An average of the user's own goes stock's way."""

    def before_run(self, runner: Runner) -> None:
        super().before_run(runner)
        averaged = list(self.ema_model.avg_parameters.values())
        device = next(self.src_model.parameters()).device
        is_each_listed_once = len({weight.data_ptr() for weight in averaged}) == len(averaged)
        self._is_batched = (
            takes_gpu_path(device)
            and not any(overrides(self.ema_model, 'avg_func', 'update_parameters'))
            and all(weight.device == device for weight in averaged)
            and is_each_listed_once
        )

    @torch.no_grad()
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self._is_batched:
            return super().after_train_iter(runner, batch_idx, data_batch, outputs)
        average = self.ema_model
        model = self.src_model
        if not self._ema_started(runner):
            return _copy(zip(average.module.state_dict().values(), model.state_dict().values()))
        trained = model.state_dict() if average.update_buffers else dict(model.named_parameters())
        pairs = [(value, trained[name]) for name, value in average.avg_parameters.items()]
        steps = int(average.steps)  # It is counted on the host.
        if steps == 0:
            _copy(pairs)
        elif steps % average.interval == 0:
            floats = (pair for pair in pairs if pair[0].is_floating_point())
            average.avg_func(*map(_Many, zip(*floats)), average.steps)
        if not average.update_buffers:
            _copy(zip(average.module.buffers(), model.buffers()))
        average.steps += 1


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    by_dtype = defaultdict(list)  # A mixed list would be copied tensor by tensor.
    for pair in pairs:
        by_dtype[pair[0].dtype].append(pair)
    for group in by_dtype.values():
        targets, sources = zip(*group)
        torch._foreach_copy_(targets, sources)
