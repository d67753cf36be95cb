"""Optimiser wrappers that never let a non-finite loss or gradient reach the weights."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.device import get_device
from mmengine.dist import all_reduce
from mmengine.logging import print_log
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from retina_plugin.compat.training import (
    clip_gradients,
    cpu_has_bfloat16,
    fastest_precision,
    set_steps_done,
)
from retina_plugin.config.lookup import type_name
from retina_plugin.engine.muon import ConvMuon
from retina_plugin.errors import UserError

# The scaler halves at each overflow, so by now no scale is going to help.
MAX_OVERFLOWS = 50


def not_finite(value: Tensor) -> Tensor:
    """1.0 where it is infinite or NaN, else 0.0, in a third of the operations of `isfinite`."""
    value = value.detach().float()
    return (value - value).nan_to_num_(1.0)


def on_any_rank(flag: Tensor) -> Tensor:
    """Whether a scalar flag is set on any rank, as 0.0 or 1.0, without leaving the device."""
    flag = flag.float()
    all_reduce(flag, 'max')
    return flag


def precision_of(wrapper: Mapping[str, Any], device_type: str | None = None) -> str:
    """The name of the dtype that an optimiser wrapper's config trains in, as it is written."""
    if 'Amp' not in type_name(wrapper):
        return 'float32'
    return _precision_named(wrapper.get('dtype'), device_type or get_device())


def _precision_named(dtype: str | torch.dtype | None, device_type: str) -> str:
    if dtype is None:
        return 'bfloat16' if device_type == 'cpu' else 'float16'
    name = str(dtype).removeprefix('torch.')
    if name == 'auto':
        return fastest_precision(device_type)
    if name not in ('float16', 'bfloat16', 'float32'):
        raise UserError(
            f"optim_wrapper.dtype is {dtype!r}. Use 'float16', 'bfloat16', 'float32' or 'auto'."
        )
    return name


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """`OptimWrapper` that stops updating, on all ranks, from the first non-finite step on.

    `halted` is a scalar on the model's device, which `DivergenceHook` reads now and then. A fused
    optimiser or `ConvMuon` skips its step on the device. For any other, the host reads the flag.
    Its state also holds gradients that are part of the way through being accumulated.
    """

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, *args, **kwargs)
        self.halted = torch.zeros((), device=self.params[0].device)
        can_skip = optimizer.defaults.get('fused') or isinstance(optimizer, ConvMuon)
        self._skips_on_device = bool(can_skip) and self.halted.device.type in ('cuda', 'cpu')
        if self._skips_on_device and isinstance(optimizer, SGD):
            # Fused SGD leaves its momentum uninitialised when its first step is skipped.
            for group in optimizer.param_groups:
                for param in group['params'] if group['momentum'] else ():
                    optimizer.state[param]['momentum_buffer'] = torch.zeros_like(param)

    @property
    def params(self) -> list[Tensor]:
        """All that the optimiser holds."""
        return [param for group in self.optimizer.param_groups for param in group['params']]

    def _grads(self) -> list[Tensor]:
        return [param.grad for param in self.params if param.grad is not None]

    def update_params(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # An infinite L1 loss has a finite gradient, so the other ranks have to be told.
        self.halted = self.halted.maximum(on_any_rank(not_finite(loss)))
        super().update_params(loss, *args, **kwargs)

    def step(self, **kwargs: Any) -> None:
        # Gradients are averaged over ranks by now, so all ranks agree on this.
        self.halted = self.halted.maximum(not_finite(clip_gradients(self, self.params)))
        self._step_unless(self.halted, **kwargs)

    def _step_unless(self, flag: Tensor, **kwargs: Any) -> None:
        if self._skips_on_device:
            self.optimizer.found_inf = flag
        elif flag:
            return
        self.optimizer.step(**kwargs)

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        # Given the true count, stock would warn that accumulated gradients were lost.
        super().initialize_count_status(model, 0 if self._grads() else init_counts, max_counts)
        set_steps_done(self, init_counts)

    def share_pending_grads(self) -> None:
        """Average partly accumulated gradients over ranks, so that rank 0 can save them for all."""
        for grad in self._grads():
            all_reduce(grad, 'mean')

    def state_dict(self) -> dict[str, Any]:
        pending = {index: p.grad for index, p in enumerate(self.params) if p.grad is not None}
        return {**super().state_dict(), 'pending_grads': pending}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        params = self.params
        for index, grad in state_dict.pop('pending_grads', {}).items():
            params[index].grad = torch.empty_like(params[index]).copy_(grad)
        # How the step is computed belongs to this machine, not to the one that saved the file.
        for saved, group in zip(state_dict['param_groups'], self.optimizer.param_groups):
            saved.update({key: group[key] for key in ('fused', 'foreach') if key in group})
        super().load_state_dict(state_dict)
        # A fused step walks raw memory, so state saved in another layout must take the weights'.
        for param, state in self.optimizer.state.items():
            for key, value in state.items():
                if torch.is_tensor(value) and value.dim() > 1 and value.shape == param.shape:
                    state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)


@OPTIM_WRAPPERS.register_module()
class GuardedAmpOptimWrapper(GuardedOptimWrapper):
    """`AmpOptimWrapper`, guarded, for GPUs and CPUs.

    Args:
        loss_scale: 'dynamic', a fixed number, or `GradScaler`'s arguments. Only float16 uses it.
        dtype: 'float16', 'bfloat16' or 'float32'. By default float16 on a GPU, bfloat16 on a CPU.
            'auto' is the device's fastest: bfloat16, float16 on a T4 or V100, or else float32.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        loss_scale: str | float | dict[str, Any] = 'dynamic',
        dtype: str | torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, **kwargs)
        self.device_type = self.halted.device.type
        name = _precision_named(dtype, self.device_type)
        self.cast_dtype: torch.dtype = getattr(torch, name)
        if self.device_type == 'cpu' and name != 'float32' and not cpu_has_bfloat16():
            message = 'This CPU has no 16-bit arithmetic, so --amp will be many times slower.'
            print_log(message, 'current', logging.WARNING)
        self._fixed_scale = float(loss_scale) if isinstance(loss_scale, int | float) else None
        settings: Any = {'init_scale': self._fixed_scale} if self._fixed_scale else loss_scale
        if settings != 'dynamic' and not isinstance(settings, dict):
            raise UserError(
                f"optim_wrapper.loss_scale is {loss_scale!r}. Use 'dynamic', a number or a dict."
            )
        settings = {'enabled': name == 'float16', **({} if settings == 'dynamic' else settings)}
        self.loss_scaler = torch.amp.GradScaler(self.device_type, **settings)
        self._overflows = torch.zeros_like(self.halted)  # In a row.

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        casts = self.cast_dtype != torch.float32
        cast = torch.autocast(self.device_type, self.cast_dtype) if casts else nullcontext()
        with super().optim_context(model), cast:
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(self.loss_scaler.scale(loss), **kwargs)

    def step(self, **kwargs: Any) -> None:
        if not self.loss_scaler.is_enabled():
            return super().step(**kwargs)
        self.loss_scaler.unscale_(self.optimizer)
        # Here a non-finite gradient is only an overflow: this one step is skipped.
        overflowed = not_finite(clip_gradients(self, self.params))
        self._overflows = (self._overflows + 1) * overflowed
        self.halted = self.halted.maximum((self._overflows >= MAX_OVERFLOWS).float())
        self._step_unless(self.halted.maximum(overflowed), **kwargs)
        self.loss_scaler.update(self._fixed_scale)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), 'loss_scaler': self.loss_scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if scaler := state_dict.pop('loss_scaler', None):
            self.loss_scaler.load_state_dict(scaler)
        super().load_state_dict(state_dict)
