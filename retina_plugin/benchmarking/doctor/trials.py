"""The loss, the assigner and a training step on one device: are they right, and how fast?"""

import copy
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.benchmarking import steps
from retina_plugin.benchmarking.costs import seconds, untrained
from retina_plugin.benchmarking.doctor.paces import Pace, paces
from retina_plugin.benchmarking.steps import autocast
from retina_plugin.benchmarking.synthetic import head_inputs, level_sizes, synthetic_batch
from retina_plugin.config.catalog import load_config

Size = tuple[int, int]

OURS, STOCK = 'retinanet_r50_fpn_focal', 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'
FAST = 'retinanet_r50_fpn_focal_fast'
FAST_PATHS = (
    'channels_last',
    'backbone.fold_bn',
    'bbox_head.loss_cls.one_pass',
    'bbox_head.packed_levels',
    'bbox_head.sparse_box_tower',
    'bbox_head.threshold_first',
    'train_cfg.assigner.sparse',
)
CHECKED_SIZE = (128, 160)
_CLASSES = 80
# Each is about ten times the rounding of a loss, and of a network's gradient, in that precision.
_LOSS_LIMITS = {'float32': 1e-4, 'float16': 5e-3, 'bfloat16': 3e-2}
_STEP_LIMIT = 5e-3


@dataclass(frozen=True)
class Trial:
    """One part, in one precision.

    Attributes:
        error: The distance from the readable version's result on the CPU, as a share of its size.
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


class Contenders:
    """The main config as shipped, with its fast paths off, and stock, all with the same weights."""

    def __init__(self, config: str = OURS, stock: str = STOCK) -> None:
        self._cfg, readable = load_config(config), load_config(config)
        readable.merge_from_dict({f'model.{key}': False for key in FAST_PATHS})
        configs = dict(ours=self._cfg, readable=readable, stock=load_config(stock))
        torch.manual_seed(0)
        self._models = {name: untrained(cfg).train() for name, cfg in configs.items()}
        weights = self._models['ours'].state_dict()
        for value in weights.values():
            if value.dim() == 1 and not value.any():  # A block that starts shut has no gradient.
                value.fill_(0.1)
        for model in self._models.values():
            model.load_state_dict(weights)

    def trials(self, device: str, precision: str, size: Size, repeats: int) -> Iterator[Trial]:
        """Check each part on a small input, and time it on two images of `size`."""
        parts: list[Any] = [
            ('loss', 'ours', self._check_loss, self._loss),
            ('assigner', 'ours', self._check_assigner, self._assigner),
            ('step', 'ours', partial(self._check_step, 'ours'), self._step),
        ]
        for part, ours, check, work in parts:
            try:
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    error, limit = check(device, precision)
                works = [work(name, device, precision, size) for name in (ours, 'stock')]
                unused = 1
                times = [[1e3 * seconds(each) for each in works] for _ in range(unused + repeats)]
                ms, stock_ms = map(statistics.median, zip(*times[unused:]))
                yield Trial(part, precision, error <= limit, error, limit, ms, stock_ms)
            except Exception as fault:  # On hardware that we have not seen, it may be anything.
                yield Trial(part, precision, False, problem=f'{type(fault).__name__}: {fault}')

    def paces(self, device: str, precision: str, size: Size, repeats: int) -> list[Pace]:
        """Time whole steps on two images of `size`, beside both peers."""
        names = {'ours': 'ours', 'stock': 'stock'}
        works = {label: self._step(name, device, precision, size) for label, name in names.items()}
        peer = steps.torchvision_detector(size, _CLASSES, self._cfg.model.backbone.depth)
        batch = synthetic_batch(2, size, 7, _CLASSES)
        works['torchvision'] = steps.torchvision_step(peer, batch, device, precision)
        return paces(works, 2, precision, repeats, device.startswith('cuda'))

    def _check_loss(self, device: str, precision: str) -> tuple[float, float]:
        inputs = _cast(head_inputs(CHECKED_SIZE, 2, 7, _CLASSES, 'cpu'), precision)
        wanted = _loss_and_grads(self._on('readable', 'cpu'), _cast(inputs, 'float32'))
        errors: list[float] = []
        for layout in (torch.contiguous_format, torch.channels_last):
            moved = _cast(inputs, precision, device, layout)
            errors += map(_distance, _loss_and_grads(self._on('ours', device), moved), wanted)
        return max(errors), _LOSS_LIMITS[precision]

    def _check_assigner(self, device: str, precision: str) -> tuple[float, float]:
        wanted = self._assigner('readable', 'cpu', 'float32', CHECKED_SIZE)()
        found = self._assigner('ours', device, precision, CHECKED_SIZE)()
        return (found.gt_inds.cpu() != wanted.gt_inds).float().mean().item(), 0.0

    def _check_step(self, ours: str, device: str, precision: str) -> tuple[float, float]:
        def error(name: str) -> float:
            return max(map(_distance, self._gradient(name, device, precision), self._true_step))

        # Rounding to 16 bits moves the readable version too, and shows how much is to be expected.
        rounding = 0 if precision == 'float32' else min(error('readable'), 0.1)
        return error(ours), _STEP_LIMIT + 3 * rounding

    @cached_property
    def _true_step(self) -> list[Tensor]:
        return self._gradient('readable', 'cpu', 'float32')

    def _gradient(self, name: str, device: str, precision: str) -> list[Tensor]:
        model, scale = self._on(name, device), 1024  # Or float16's small gradients would vanish.
        total = _total_loss(model, synthetic_batch(2, CHECKED_SIZE, 7, _CLASSES), device, precision)
        weights = [each for each in model.parameters() if each.requires_grad]
        grads = torch.autograd.grad(total * scale, weights)
        return [total.detach(), torch.cat([grad.flatten() for grad in grads]) / scale]

    def _loss(self, name: str, device: str, precision: str, size: Size) -> Callable[[], Any]:
        inputs = _cast(head_inputs(size, 2, 7, _CLASSES, device), precision, device)
        work = partial(_loss_and_grads, self._on(name, device), inputs)
        return autocast(device, precision)(work)

    def _assigner(self, name: str, device: str, precision: str, size: Size) -> Callable[[], Any]:
        head = self._on(name, device).bbox_head
        boxes = synthetic_batch(1, size, 100, _CLASSES)['data_samples'][0].gt_instances.to(device)
        anchors = torch.cat(head.prior_generator.grid_priors(level_sizes(size), device=device))
        work = partial(head.assigner.assign, InstanceData(priors=anchors), boxes)
        return autocast(device, precision)(work)

    def _step(self, name: str, device: str, precision: str, size: Size) -> Callable[[], Any]:
        model, batch = self._on(name, device), synthetic_batch(2, size, 7, _CLASSES)
        return steps.mmdet_step(model, self._cfg.optim_wrapper, batch, precision, name != 'stock')

    def _on(self, name: str, device: str) -> Any:
        return self._models[name].to(torch.device(device))


def _total_loss(model: Any, batch: dict[str, Any], device: str, precision: str) -> Tensor:
    data = model.data_preprocessor(copy.deepcopy(batch), True)
    with autocast(device, precision):
        return model.parse_losses(model(**data, mode='loss'))[0]


def _cast(
    inputs: Any, precision: str, device: str = 'cpu', layout: Any = torch.contiguous_format
) -> Any:
    logits, deltas, instances, metas = inputs
    form: Any = dict(device=device, dtype=getattr(torch, precision), memory_format=layout)
    maps = ([one.detach().to(**form).requires_grad_() for one in each] for each in (logits, deltas))
    return *maps, [each.to(device) for each in instances], metas


def _loss_and_grads(model: Any, inputs: Any) -> list[Tensor]:
    losses = model.bbox_head.loss_by_feat(*inputs)
    total: Any = sum(losses['loss_cls']) + sum(losses['loss_bbox'])
    return [total.detach(), *torch.autograd.grad(total, inputs[0] + inputs[1])]


def _distance(found: Tensor, wanted: Tensor) -> float:
    """Infinite if `found` is not all numbers."""
    found, wanted = found.cpu().double(), wanted.double()
    share = (found - wanted).norm() / wanted.norm().clamp(min=1e-30)
    return share.nan_to_num(torch.inf, torch.inf).item()
