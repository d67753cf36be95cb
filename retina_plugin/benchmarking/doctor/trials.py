"""Are the loss, the assigner and a training step right on a device?"""

import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from mmengine import Config
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.benchmarking.costs import seconds, untrained
from retina_plugin.benchmarking.steps import autocast
from retina_plugin.benchmarking.synthetic import head_inputs, level_sizes, synthetic_batch
from retina_plugin.config.lookup import type_name
from retina_plugin.models import TimmBackbone

Size = tuple[int, int]
Work = Callable[[], Any]

CLASSES = 80
BOXES = 7
_FAST_PATHS = (
    'channels_last',
    'bbox_head.fused_relu',
    'bbox_head.loss_cls.one_pass',
    'bbox_head.packed_levels',
    'bbox_head.sparse_box_tower',
    'bbox_head.threshold_first',
    'train_cfg.assigner.sparse',
)
_CHECKED_SIZE = (128, 160)
# Each is about ten times the rounding of a loss, and of a network's gradient, in that precision.
_LOSS_LIMITS = {'float32': 1e-4, 'float16': 5e-3, 'bfloat16': 3e-2}
_STEP_LIMIT = 5e-3
_MOST_ROUNDING = 0.1
_LOSS_SCALE = 1024  # Or float16's small gradients would vanish.


@dataclass(frozen=True)
class Trial:
    """One part, in one precision.

    Attributes:
        error: The distance from the readable version's result on the CPU, as a share of its size.
        ms, stock_ms: The times of the loss or the assigner. A step's are in the paces.
        problem: What was raised, if it could not be run.
    """

    part: str
    precision: str
    agrees: bool
    error: float | None = None
    limit: float | None = None
    ms: float | None = None
    stock_ms: float | None = None
    problem: str | None = None


class Recipe:
    """A config's model as shipped, and with its fast paths off, with the same random weights.

    Both stay on the CPU. A trial works on a copy, so that it leaves nothing on a card.
    """

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        torch.manual_seed(0)
        self.shipped = untrained(cfg).train()
        for weight in self.shipped.state_dict().values():
            if weight.dim() == 1 and weight.abs().max() < 1e-4:
                weight.fill_(0.1)  # A block that starts shut has no gradient to compare.
        self.readable = untrained(_without_fast_paths(cfg)).train()
        self.readable.load_state_dict(self.shipped.state_dict())

    @cached_property
    def true_step(self) -> list[Tensor]:
        """The readable version's loss and gradient, on the CPU in float32."""
        return _loss_and_gradient(self.readable, 'cpu', 'float32')


def try_loss(
    recipe: Recipe, stock: Any, device: str, precision: str, size: Size, repeats: int
) -> Trial:
    """Check the loss in both memory layouts, and time it beside stock's on images of `size`."""

    def attempt() -> Trial:
        head = copied_to(recipe.shipped.bbox_head, device)
        inputs = _converted(head_inputs(_CHECKED_SIZE, 2, BOXES, CLASSES, 'cpu'), precision, 'cpu')
        wanted = _head_loss(recipe.readable.bbox_head, _converted(inputs, 'float32', 'cpu'))
        errors = []
        for layout in (torch.contiguous_format, torch.channels_last):
            found = _head_loss(head, _converted(inputs, precision, device, layout))
            errors.append(_largest_distance(found, wanted))

        timed = _converted(head_inputs(size, 2, BOXES, CLASSES, device), precision, device)
        ours = partial(_head_loss, head, timed)
        theirs = partial(_head_loss, copied_to(stock.bbox_head, device), timed)
        with autocast(device, precision):
            times = _median_ms([ours, theirs], repeats)
        return _judged('loss', precision, max(errors), _LOSS_LIMITS[precision], *times)

    return _guarded('loss', precision, attempt)


def try_assigner(
    recipe: Recipe, stock: Any, device: str, precision: str, size: Size, repeats: int
) -> Trial:
    """Check that every anchor is matched alike, and time the matching beside stock's."""

    def attempt() -> Trial:
        wanted = _assigning(recipe.readable, 'cpu', _CHECKED_SIZE)()
        with autocast(device, precision):
            found = _assigning(recipe.shipped, device, _CHECKED_SIZE)()
            works = [_assigning(model, device, size) for model in (recipe.shipped, stock)]
            times = _median_ms(works, repeats)
        share_unlike = (found.gt_inds.cpu() != wanted.gt_inds).float().mean().item()
        return _judged('assigner', precision, share_unlike, 0.0, *times)

    return _guarded('assigner', precision, attempt)


def try_step(part: str, recipe: Recipe, device: str, precision: str) -> Trial:
    """Check a step's loss and gradient, with the layout and the TF32 settings that train."""

    def error_of(model: Any) -> float:
        return _largest_distance(_loss_and_gradient(model, device, precision), recipe.true_step)

    def attempt() -> Trial:
        # TF32 and 16 bits move the readable version too, which shows how much is to be expected.
        is_exact = device == 'cpu' and precision == 'float32'
        rounding = 0.0 if is_exact else min(error_of(recipe.readable), _MOST_ROUNDING)
        return _judged(part, precision, error_of(recipe.shipped), _STEP_LIMIT + 3 * rounding)

    return _guarded(part, precision, attempt)


def copied_to(model: Any, device: str) -> Any:
    return copy.deepcopy(model).to(torch.device(device))


def _without_fast_paths(cfg: Config) -> Config:
    cfg = copy.deepcopy(cfg)
    cfg.merge_from_dict({f'model.{key}': False for key in _FAST_PATHS})
    if type_name(cfg.model.backbone) == 'FoldedResNet':
        cfg.model.backbone.fold_bn = False
    return cfg


def _judged(
    part: str,
    precision: str,
    error: float,
    limit: float,
    ms: float | None = None,
    stock_ms: float | None = None,
) -> Trial:
    return Trial(part, precision, error <= limit, error, limit, ms, stock_ms)


def _guarded(part: str, precision: str, attempt: Callable[[], Trial]) -> Trial:
    try:
        return attempt()
    except Exception as fault:  # On hardware that we have not seen, it may be anything.
        return Trial(part, precision, False, problem=f'{type(fault).__name__}: {fault}')


def _median_ms(works: list[Work], repeats: int) -> list[float]:
    """They take turns, after one that is not timed."""
    for work in works:
        work()
    turns = [[1e3 * seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*turns)]


def _loss_and_gradient(model: Any, device: str, precision: str) -> list[Tensor]:
    model = copied_to(model, device)
    if isinstance(model.backbone, TimmBackbone):
        model.backbone.net.eval()  # Or each pass that is compared would draw other positions.
    data = model.data_preprocessor(synthetic_batch(2, _CHECKED_SIZE, BOXES, CLASSES), True)
    with autocast(device, precision):
        total, _ = model.parse_losses(model(**data, mode='loss'))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    grads = torch.autograd.grad(total * _LOSS_SCALE, weights)
    return [total.detach(), torch.cat([grad.flatten() for grad in grads]) / _LOSS_SCALE]


def _assigning(model: Any, device: str, size: Size) -> Work:
    head = model.bbox_head
    boxes = synthetic_batch(1, size, 100, CLASSES)['data_samples'][0].gt_instances.to(device)
    anchors = torch.cat(head.prior_generator.grid_priors(level_sizes(size), device=device))
    return partial(head.assigner.assign, InstanceData(priors=anchors), boxes)


def _converted(
    inputs: Any, precision: str, device: str, layout: Any = torch.contiguous_format
) -> Any:
    """A copy of `head_inputs` in that precision and layout, on that device."""

    def convert(level: Tensor) -> Tensor:
        dtype = getattr(torch, precision)
        return level.detach().to(device, dtype, memory_format=layout).requires_grad_()

    logits, deltas, instances, metas = inputs
    moved = [boxes.to(device) for boxes in instances]
    return list(map(convert, logits)), list(map(convert, deltas)), moved, metas


def _head_loss(head: Any, inputs: Any) -> list[Tensor]:
    """The total loss, and its gradient for each level's logits and deltas."""
    logits, deltas, instances, metas = inputs
    losses = head.loss_by_feat(logits, deltas, instances, metas)
    total: Any = sum(losses['loss_cls']) + sum(losses['loss_bbox'])
    return [total.detach(), *torch.autograd.grad(total, logits + deltas)]


def _largest_distance(found: list[Tensor], wanted: list[Tensor]) -> float:
    return max(map(_distance, found, wanted))


def _distance(found: Tensor, wanted: Tensor) -> float:
    """As a share of the size of `wanted`. It is infinite if `found` is not all numbers."""
    difference = found.cpu().double() - wanted.double()
    share = difference.norm() / wanted.double().norm().clamp(min=1e-30)
    return share.nan_to_num(torch.inf, torch.inf).item()
