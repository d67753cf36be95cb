"""Training steps that are recorded once for each shape of batch, and then replayed."""

import logging
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from retina_plugin.errors import UserError
from retina_plugin.models.fast.fallback import (
    foreign_code,
    foreign_methods,
    hooks,
    overrides,
    steps_aside,
)
from retina_plugin.models.head import PriorRetinaHead
from retina_plugin.models.targets import level_losses
from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.building import match_batch, one_by_one
from retina_plugin.models.targets.truth import Truth, truth_of
from retina_plugin.ops.fast import recording
from retina_plugin.ops.fast.constants import constant
from retina_plugin.ops.matching import Padded

Step = recording.Recording | recording.Capture

_FEWEST_BOXES, _MOST_BOXES = 16, 1024  # Counts are rounded up to the first times a power of 4.
_LIMIT = 0.02  # Of the check, as a share. A GPU's sums come in any order, and round to 16 bits.
_PLAIN = bool, int, float, str, type(None), tuple, np.generic


class Replay:
    """Holds a detector's recorded steps. On a CUDA device, each is captured as a CUDA graph.

    A shape's first batch takes the plain step. Its second is recorded, and the recording is held
    to the plain step. If that fails, every later step is a plain one.

    Args:
        pad_to: Pad each batch's height and width to a multiple of this, so that there are few
            shapes. Anchors on it are ignored, but features at the images' edge change a little.
        max_graphs: Shapes that come after this many take the plain step.
    """

    def __init__(self, pad_to: int = 1, max_graphs: int = 32) -> None:
        for name, value in (('pad_to', pad_to), ('max_graphs', max_graphs)):
            if not isinstance(value, int) or value < 1:
                raise UserError(f'replay.{name} must be 1 or more, not {value!r}.')
        self.pad_to, self.max_graphs = pad_to, max_graphs
        self.steps: dict[Hashable, Step] = {}
        self.failure: str | None = None
        self._grids: dict[Hashable, Grid] = {}
        self._recorded = 0
        self._settings: Any = None
        self._memory: recording.CudaMemory | None = None
        self._awaited: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.pad_to, self.max_graphs)  # A copy of a model has weights of its own.

    def loss(self, detector: Any, images: Tensor, samples: SampleList) -> dict[str, Any] | None:
        """The detector's losses, or None where replaying does not apply."""
        if self.failure or steps_aside(self, 'Replaying the step', _obstacles(detector)):
            return None
        below, beside = (-side % self.pad_to for side in images.shape[2:])
        images = F.pad(images, (0, beside, 0, below)) if below or beside else images
        if (settings := _settings(detector)) != self._settings:
            self._settings = settings
            self._forget()
        head, grid = detector.bbox_head, self._grids.get(images.shape)
        # A second forward pass would overwrite what the first has kept for its backward pass.
        if grid is not None and not (self._awaited and self._awaited()):
            instances, ignored, metas = unpack_gt_instances(samples)
            truth = truth_of(head, grid, instances, metas, ignored, _rounded)
            if losses := self._replayed(detector, grid, images, truth):
                return losses
        features = detector.extract_feat(images)
        if self._recorded < self.max_graphs and len(self._grids) < 4 * self.max_graphs:
            self._grids[images.shape] = head.anchor_cache.grid(features)
        return head.loss(features, samples)

    def _forget(self) -> None:
        self.steps, self._grids, self._memory = {}, {}, None

    def _replayed(
        self, detector: Any, grid: Grid, images: Tensor, truth: Truth
    ) -> dict[str, Any] | None:
        given = [images, truth.boxes.boxes, truth.regions.boxes, truth.labels, truth.padding]
        optional = truth.scores, truth.labelled
        inputs = [*given, *(each for each in optional if each is not None)]
        key = *((each.shape, each.dtype) for each in inputs), truth.scores is None
        weights = [weight for weight in detector.parameters() if weight.requires_grad]
        if key not in self.steps:
            if self._recorded >= self.max_graphs or truth.labels.shape[1] > _MOST_BOXES:
                return None
            try:
                with _buffers_kept(detector):
                    function = _static_pass(detector, grid, truth)
                    self.steps[key] = self._record(function, weights, grid, inputs)
            except Exception as error:  # On hardware that we have not seen, it may be anything.
                cause = str(error).strip().partition('\n')[0]
                message = f'The step cannot be replayed here, so it runs plainly: {cause}'
                print_log(message, 'current', logging.WARNING)
                self.failure = message
                self._forget()
                return None
        turn = _Turn(self.steps[key], inputs)
        self._awaited = weakref.ref(turn)
        sums, figures = _Replayed.apply(turn, *weights)
        # Outside the recording, since ranks pool their counts, and record at different steps.
        of_class, of_box = sums / detector.bbox_head.normaliser(figures[3])
        return detector.bbox_head.named(list(of_class), list(of_box), figures[:3])

    def _record(
        self, function: recording.Pass, weights: list[Tensor], grid: Grid, inputs: list[Tensor]
    ) -> Step:
        self._recorded += 1
        # Unequal, so that a mix-up of two losses shows. Small, so that float16 does not overflow.
        slope = torch.linspace(0.01, 0.02, 2 * len(grid.counts), device=inputs[0].device).view(
            2, -1
        )
        wanted = recording.whole_pass(function, weights, slope, inputs)
        step: Step = recording.Recording(function, weights, slope, inputs)
        if inputs[0].is_cuda:
            assert isinstance(step, recording.Recording)
            self._memory = self._memory or recording.CudaMemory(slope.device)
            step = recording.Capture(step, slope, inputs, self._memory)
        found = *step.forward(inputs), step.backward(slope)
        for name, mine, plain in zip(('loss', 'matching', 'gradient'), found, wanted):
            if not (mine - plain).norm() <= _LIMIT * plain.norm():
                raise ArithmeticError(f"its {name} is not the plain step's")
        return step


def _rounded(count: int) -> int:
    return _FEWEST_BOXES if count <= _FEWEST_BOXES else 4 * _rounded(-(-count // 4))


def _static_pass(detector: Any, grid: Grid, like: Truth) -> recording.Pass:
    """Images and padded labels to (2, levels) summed losses, and the counts of anchors."""
    lengths = like.boxes.lengths, like.regions.lengths
    present = like.scores is not None, like.labelled is not None

    def function(inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        images, boxes, regions, labels, padding, *rest = inputs
        scores, labelled = (rest.pop(0) if is_there else None for is_there in present)
        real, ignored = map(Padded, (boxes, regions), lengths)
        head, truth = detector.bbox_head, Truth(real, labels, scores, ignored, padding, labelled)
        match, one = partial(match_batch, head, grid, truth), constant((1.0,), boxes)[0]
        *outputs, targets = head.matched_outputs(detector.extract_feat(images), grid, match)
        of_class, of_box, states = head.matched_losses(*outputs, grid, targets, one)
        sums = torch.stack([*of_class, *of_box]).view(2, -1)
        return sums, torch.cat([states, targets.count[None]])

    return function


def _obstacles(detector: Any) -> Iterator[str]:
    """Whatever must run at every step, in words. A replay runs no Python."""
    head = detector.bbox_head
    if not isinstance(head, PriorRetinaHead):
        yield f'the head is {type(head).__name__}'
        return
    yield from foreign_methods(detector, 'loss', 'extract_feat')
    yield from overrides(head, 'loss')
    yield from head.loss_watchers()
    yield from one_by_one(head)
    yield from level_losses.unusual_class_loss(head)
    yield from level_losses.unusual_box_loss(head)
    for part in (head.assigner, head.bbox_coder, head.prior_generator):
        yield from foreign_code(part)
    for module in detector.modules():
        yield from foreign_code(module)
        yield from foreign_methods(module, 'forward')
        if module is not detector:
            yield from hooks(module)
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            yield 'SyncBatchNorm waits for other processes'
        if vars(module).get('with_cp'):
            yield 'with_cp runs layers again in the backward pass'
    if any(weight._backward_hooks for weight in detector.parameters()):
        yield 'a weight has a hook'


def _settings(detector: Any) -> list[Any]:
    """All that a recording takes as fixed, and that a training hook might change."""
    head, device = detector.bbox_head, detector.bbox_head.retina_cls.weight.device.type
    found: list[Any] = [torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)]
    found += [repr(head.loss_cls.alpha), head.train_cfg.get('pos_weight'), id(head.prior_generator)]
    for part in (*detector.modules(), head.assigner, head.bbox_coder):
        values = vars(part).values()
        found += [type(part), *(value for value in values if isinstance(value, _PLAIN))]
        for items in (value for value in values if type(value) is list):
            found += [item for item in items if isinstance(item, _PLAIN)]
    tensors = *detector.parameters(), *detector.buffers()
    return [*found, *((each.data_ptr(), each.requires_grad) for each in tensors)]


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what trial passes do to batch norm's statistics."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


class _Turn:
    """One use of a step. It lives until its backward pass has run, or no longer can."""

    def __init__(self, step: Step, inputs: list[Tensor]) -> None:
        self.step, self.inputs = step, inputs


class _Replayed(torch.autograd.Function):
    """Hands a replay's gradients to autograd, so that DDP and loss scaling work as ever."""

    @staticmethod
    def forward(ctx: Any, turn: _Turn, *weights: Tensor) -> tuple[Tensor, Tensor]:
        ctx.turn, ctx.weights = turn, weights
        sums, figures = turn.step.forward(turn.inputs)
        ctx.mark_non_differentiable(figures)
        return sums, figures

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slope: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        turn, ctx.turn = ctx.turn, None
        if turn is None:
            raise UserError('A replayed step has one backward pass. Set model.replay=None.')
        return None, *recording.as_gradients(turn.step.backward(slope.contiguous()), ctx.weights)
