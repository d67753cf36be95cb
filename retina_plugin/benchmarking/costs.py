"""What a config costs to train and to run, on synthetic input."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope, MessageHub
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from retina_plugin.benchmarking.memory import peak_bytes
from retina_plugin.benchmarking.synthetic import add_masks, synthetic_batch
from retina_plugin.config.input import input_of
from retina_plugin.config.lookup import class_counts, datasets_of, dicts_in, type_name
from retina_plugin.engine.safeguards import add_safeguards
from retina_plugin.modelfile.file import load_model
from retina_plugin.models.prior import DEFAULT_PRIOR, settle_prior


def input_size(cfg: Config) -> tuple[int, int]:
    """The (height, width) of the largest landscape image that the test pipeline gives."""
    rule = input_of(cfg).resize
    scale = rule.scale if rule and rule.longer_side and rule.scale else (800, 1333)
    return min(scale), max(scale)


def loads_masks(cfg: Config) -> bool:
    """Whether the config trains on instance masks."""
    return any(step.get('with_mask') for step in dicts_in(datasets_of(cfg, 'train')))


def measure(cfg: Config, checkpoint: str | None, repeats: int) -> dict[str, Any]:
    """Time the config's model on the device that is there, with its optimiser and precision.

    Times are medians. FLOPs and latency, from pixels to detections, are for one image.
    """
    cfg = copy.deepcopy(cfg)
    add_safeguards(cfg)  # As `retina train` would.
    device = get_device()
    size = input_size(cfg)
    batch = cfg.train_dataloader.batch_size
    with DefaultScope.overwrite_default_scope('mmdet'):
        built = load_model(checkpoint, cfg).build() if checkpoint else untrained(cfg)
        model: Any = built.to(device).eval()
        optimiser = build_optim_wrapper(model, copy.deepcopy(cfg.optim_wrapper))
    for group in optimiser.param_groups:
        group['lr'] = 0.0  # The same work at every step, with no risk of diverging on noise.
    classes = min(class_counts(cfg.model), default=1)
    one = synthetic_batch(1, size, 7, classes)
    many = synthetic_batch(batch, size, 7, classes)
    if loads_masks(cfg):
        add_masks(many)
    # Some detectors ask a runner how far it has got, or has to go. These are a long run's steps.
    MessageHub.get_instance('benchmark').update_info_dict(dict(epoch=0, iter=0, max_iters=10**6))

    with torch.no_grad():
        # The counter's hooks make the fast paths fall back, so it sees every layer on every cell.
        # It does not see into fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model.test_step(copy.deepcopy(one))
        latency = _median_seconds(lambda: model.test_step(copy.deepcopy(one)), repeats)

    def step() -> None:
        model.train_step(copy.deepcopy(many), optimiser)

    model.train()
    step_seconds = _median_seconds(step, repeats)
    state = [value for part in optimiser.optimizer.state.values() for value in part.values()]
    # The weights and the optimiser's state, to which a step's peak is added.
    held = sum(value.nbytes for value in (*model.parameters(), *state) if torch.is_tensor(value))
    return dict(
        input=f'{batch}x{size[0]}x{size[1]}',
        parameters=sum(weights.numel() for weights in model.parameters()),
        gflops=counter.get_total_flops() / 2e9,  # MMDetection counts a multiply-add once.
        train_images_per_second=batch / step_seconds,
        train_peak_mb=(held + peak_bytes(step, device)) / 1e6,
        latency_ms=latency * 1e3,
    )


def untrained(cfg: Config) -> Any:
    """The model with fresh weights, so that nothing is downloaded."""
    settings = copy.deepcopy(cfg.model)
    settle_prior(settings, DEFAULT_PRIOR)
    for part in dicts_in(settings):
        if isinstance(init := part.get('init_cfg'), dict) and type_name(init) == 'Pretrained':
            part['init_cfg'] = None
    model = revert_sync_batchnorm(MODELS.build(settings))
    for part in model.children():
        if hasattr(part, 'init_weights'):
            part.init_weights()
    return model


def seconds(work: Callable[[], object]) -> float:
    """The wall time of one call, including what it leaves queued on a GPU."""
    wait = torch.cuda.synchronize if get_device() == 'cuda' else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def _median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    return statistics.median(seconds(work) for _ in range(repeats))
