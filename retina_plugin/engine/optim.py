"""Optimiser wrappers that never let a non-finite loss or gradient reach the weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.dist import all_reduce
from mmengine.logging import print_log
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from retina_plugin.compat.training import (
    clip_gradients,
    cpu_has_bfloat16,
    is_bfloat16_faster,
    set_steps_done,
)
from retina_plugin.errors import UserError

# The scaler halves at each overflow, so by now no scale is going to help.
MAX_OVERFLOWS = 50


def on_any_rank(flag: Tensor) -> Tensor:
    """Whether a scalar flag is set on any rank, as 0.0 or 1.0, without leaving the device."""
    flag = flag.float()
    all_reduce(flag, 'max')
    return flag


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """`OptimWrapper` that stops updating, on all ranks, from the first non-finite step on.

    `halted` is a scalar on the model's device, which `DivergenceHook` reads now and then. A fused
    optimiser skips its step on the device. For any other, the host has to read the flag each step.
    Its state also holds gradients that are part of the way through being accumulated.
    """

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, *args, **kwargs)
        self.params: list[Tensor] = [p for group in optimizer.param_groups for p in group['params']]
        self.halted = torch.zeros((), device=self.params[0].device)
        self._skips_on_device = bool(optimizer.defaults.get('fused'))
        if self._skips_on_device and isinstance(optimizer, SGD):
            # Fused SGD leaves its momentum uninitialised when its first step is skipped.
            for group in optimizer.param_groups:
                for param in group['params'] if group['momentum'] else ():
                    optimizer.state[param]['momentum_buffer'] = torch.zeros_like(param)

    def _grads(self) -> list[Tensor]:
        return [param.grad for param in self.params if param.grad is not None]

    def update_params(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # An infinite L1 loss has a finite gradient, so the other ranks have to be told.
        self.halted = self.halted.maximum(on_any_rank(~loss.detach().isfinite()))
        super().update_params(loss, *args, **kwargs)

    def step(self, **kwargs: Any) -> None:
        # Gradients are averaged over ranks by now, so all ranks agree on this.
        norm = nn.utils.get_total_norm(self._grads())
        self.halted = self.halted.maximum((~norm.isfinite()).float())
        if self._skips_on_device:
            self.optimizer.found_inf = self.halted
        elif self.halted:
            return
        super().step(**kwargs)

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
        for index, grad in state_dict.pop('pending_grads', {}).items():
            self.params[index].grad = torch.empty_like(self.params[index]).copy_(grad)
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
        dtype: 'float16' or 'bfloat16'. By default float16 on a GPU and bfloat16 on a CPU.
            'auto' is bfloat16 on a device where that is faster, and else float32.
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
        name = str(dtype or ('bfloat16' if self.device_type == 'cpu' else 'float16'))
        name = name.removeprefix('torch.')
        if name == 'auto':
            name = 'bfloat16' if is_bfloat16_faster(self.device_type) else 'float32'
        elif name not in ('float16', 'bfloat16'):
            raise UserError(
                f"optim_wrapper.dtype is {dtype!r}. Use 'float16', 'bfloat16' or 'auto'."
            )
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
        # Here a non-finite gradient is only an overflow, and the scaler skips that step. To have
        # it skip once halted as well, give it one.
        overflowed = ~nn.utils.get_total_norm(self._grads(), torch.inf).isfinite()
        self._overflows = (self._overflows + 1) * overflowed
        self.halted = self.halted.maximum((self._overflows >= MAX_OVERFLOWS).float())
        self._grads()[0].add_(torch.where(self.halted > 0, torch.inf, 0.0))
        if self.clip_grad_kwargs:
            self.loss_scaler.unscale_(self.optimizer)
            clip_gradients(self)
        self.loss_scaler.step(self.optimizer, **kwargs)
        self.loss_scaler.update(self._fixed_scale)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), 'loss_scaler': self.loss_scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if scaler := state_dict.pop('loss_scaler', None):
            self.loss_scaler.load_state_dict(scaler)
        super().load_state_dict(state_dict)
