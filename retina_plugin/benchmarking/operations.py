"""Counting what a training step launches. With small batches, a GPU's time follows that count."""

import copy
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from mmdet.registry import HOOKS, MODELS
from mmengine import Config, MessageHub
from mmengine.hooks import RuntimeInfoHook
from mmengine.optim import build_optim_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from retina_plugin.benchmarking.synthetic import synthetic_batch
from retina_plugin.compat import late_scalars
from retina_plugin.engine.hooks.divergence import DivergenceHook
from retina_plugin.engine.safeguards import add_safeguards
from retina_plugin.ops.fast.paths import gpu_path


class Operations(TorchDispatchMode):
    """Within it, `counts` gathers each of torch's operations that is not a view, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def operations_of(work: Callable[[], Any]) -> Counter[str]:
    """What the second call of `work` launches. The first fills the caches."""
    work()
    with Operations() as seen:
        work()
    return seen.counts


def forward_and_backward(
    model: Any, images: int, size: tuple[int, int], boxes: int = 7
) -> Callable[[], None]:
    """A detector's training pass on its device, from a batch that is already there."""
    device = next(model.parameters()).device
    samples = synthetic_batch(images, size, boxes, model.bbox_head.num_classes)['data_samples']
    samples = [sample.to(device) for sample in samples]
    pixels = torch.zeros(images, 3, *size, device=device)

    def work() -> None:
        model.zero_grad()
        model.parse_losses(model(pixels, samples, mode='loss'))[0].backward()

    return work


def rest_of_step(cfg: Config, images: int, ours: bool = True) -> dict[str, int]:
    """The operations around the pass, part by part, with EMA added. Those of the host count too.

    It runs a GPU's path on the CPU. With `ours`, the config has what `retina train` would add.
    """
    cfg = copy.deepcopy(cfg)
    cfg.custom_hooks = [dict(type='EMAHook')]
    hub, hooks = MessageHub('counting'), [RuntimeInfoHook()]
    if ours:
        add_safeguards(cfg)
        late_scalars.install(hub)
        hooks.append(DivergenceHook(interval=1000))
    else:
        cfg.optim_wrapper.optimizer.foreach = True  # As on a GPU.
    model = MODELS.build(cfg.model).train()
    wrapper, ema = build_optim_wrapper(model, cfg.optim_wrapper), HOOKS.build(cfg.custom_hooks[0])
    wrapper.message_hub = hub
    runner = SimpleNamespace(model=model, optim_wrapper=wrapper, message_hub=hub, epoch=0, iter=0)
    batch = synthetic_batch(images, (60, 90), 7, 1)
    logged = dict.fromkeys(('loss', 'loss_cls', 'loss_bbox'), torch.ones(()))
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight) if weight.requires_grad else None
    loss = torch.ones((), requires_grad=True)
    parts: dict[str, Callable[[], Any]] = {
        'preprocessor': lambda: model.data_preprocessor(batch, True),
        'optimiser': wrapper.optimizer.step,
        'guard and clipping': lambda: wrapper.update_params(loss),
        'EMA': lambda: ema.after_train_iter(runner, 0),
        'logging': lambda: [hook.after_train_iter(runner, 0, batch, logged) for hook in hooks],
    }
    wrapper.optimizer.step = wrapper.zero_grad = lambda: None  # The first has its own row.
    with gpu_path():
        ema.before_run(runner)
        return {name: operations_of(work).total() for name, work in parts.items()}
