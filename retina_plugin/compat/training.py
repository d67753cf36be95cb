"""Fault: resuming and saving a run take state and methods that MMEngine and torch keep private."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from mmengine.hooks import CheckpointHook
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from mmengine.runner.loops import _update_losses
from torch import Tensor, nn

_WORTHWHILE = 1.3  # Casting back and forth costs time too.
# Among recent cards: the GTX 16 series, the MX450 and MX550, and the T400 to T2000.
_NO_TENSOR_CORES = re.compile(r'GTX|\bMX\d|\bT\d{3,4}\b')


def move_to(loop: Any, *, epoch: int | None = None, step: int | None = None) -> None:
    """Set how many whole epochs, or steps in all, a training loop has done."""
    if epoch is not None:
        loop._epoch = epoch
    if step is not None:
        loop._iter = step


def current_val_interval(loop: Any) -> int:
    """The validation interval where the loop now is, given its `dynamic_intervals`."""
    loop._decide_current_val_interval()
    return loop.val_interval


def without_losses(outputs: list[Any], history: dict[str, Any]) -> list[Any]:
    """A validation or test step's samples. Losses that the model appended go to `history`."""
    return _update_losses(outputs, history)[0]


def has_seed_for_each_rank(runner: Runner) -> bool:
    """The config's `randomness.diff_rank_seed`."""
    return runner._randomness_cfg.get('diff_rank_seed', False)


def set_steps_done(wrapper: Any, steps: int) -> None:
    """Tell an optimiser wrapper where it is in accumulating gradients."""
    wrapper._inner_count = steps
    # Schedulers warn if they step before the optimiser has, as they must under accumulation.
    wrapper._global_step = 0


def take_up_plateau(scheduler: Any, state: dict[str, Any]) -> None:
    """Give a plateau scheduler a saved one's counts, and leave it its own settings."""
    names = ['last_step', '_global_step', 'cooldown_counter']
    if (state['monitor'], state['rule']) == (scheduler.monitor, scheduler.rule):
        names += ['best', 'num_bad_epochs']
    for name in names:
        setattr(scheduler, name, state[name])


@contextmanager
def without_other_ranks() -> Iterator[None]:
    """Within the block the process seems to be in no distributed job, so it waits for nobody."""
    members: Any = torch.distributed.GroupMember
    group = members.WORLD
    members.WORLD = None
    try:
        yield
    finally:
        members.WORLD = group


def clip_gradients(wrapper: Any, params: list[Tensor]) -> Tensor:
    """Apply an optimiser wrapper's `clip_grad`, if any, and give the gradient's norm before it."""
    settings = wrapper.clip_grad_kwargs
    by_norm = settings and wrapper.clip_func is nn.utils.clip_grad_norm_
    if by_norm and type(wrapper)._clip_grad is OptimWrapper._clip_grad:
        norm = wrapper.clip_func(params, **{**settings, 'error_if_nonfinite': False})
        wrapper.message_hub.update_scalar('train/grad_norm', norm)  # Stock would read it first.
        return norm
    norm = nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
    if settings:
        wrapper._clip_grad()
    return norm


def cpu_has_bfloat16() -> bool:
    """Whether torch has fast bfloat16 convolutions for this CPU, native or emulated."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_bfloat16_faster(device_type: str) -> bool:
    """Whether the device has bfloat16 instructions that pay. Others emulate them, or have none."""
    if device_type == 'cpu':
        has_instructions = (
            torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        )
        return has_instructions and cpu_has_bfloat16() and _bfloat16_gain() > _WORTHWHILE
    return device_type == 'cuda' and torch.cuda.is_bf16_supported(including_emulation=False)


def fastest_precision(device_type: str) -> str:
    """The name of the dtype that trains fastest there."""
    if is_bfloat16_faster(device_type):
        return 'bfloat16'
    # From the V100 on, most cards have tensor cores for float16.
    is_recent = device_type == 'cuda' and torch.cuda.get_device_capability() >= (7, 0)
    has_tensor_cores = is_recent and not _NO_TENSOR_CORES.search(torch.cuda.get_device_name())
    return 'float16' if has_tensor_cores else 'float32'


@cache
def _bfloat16_gain() -> float:
    """How many times faster a convolution is. Some CPUs' instructions are no faster at all."""
    best = {torch.float32: math.inf, torch.bfloat16: math.inf}
    for dtype in [*best] * 8:
        images, weights = (
            torch.ones(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
            for shape in ((4, 128, 40, 40), (128, 128, 3, 3))
        )
        start = time.thread_time()  # Not the wall clock, which other programs would stretch.
        torch.conv2d(images, weights)
        best[dtype] = min(best[dtype], time.thread_time() - start)
    return best[torch.float32] / max(best[torch.bfloat16], 1e-9)


class OpenCheckpointHook(CheckpointHook):
    """`CheckpointHook` that decides when to save, and leaves how to two public methods."""

    def save_due(self, runner: Runner) -> None:
        """Save the checkpoint that the interval calls for."""
        raise NotImplementedError

    def save_if_best(self, runner: Runner, metrics: dict[str, Any]) -> None:
        """Save a checkpoint for each of `key_indicators` that is at its best."""
        raise NotImplementedError

    def _save_checkpoint(self, runner: Runner) -> None:
        self.save_due(runner)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if self.save_best:
            if 'auto' in self.key_indicators:
                self._init_rule(self.rules, [next(iter(metrics))])
            self.save_if_best(runner, metrics)
