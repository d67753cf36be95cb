"""One training step of ours, of stock MMDetection and of torchvision, on equal terms."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmengine.optim import build_optim_wrapper
from torch.autograd import DeviceType
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

Step = Callable[[], Any]


def autocast(device: str, precision: str) -> torch.autocast:
    """Mixed precision by the name of its dtype. With 'float32' it is off."""
    dtype = None if precision == 'float32' else getattr(torch, precision)
    return torch.autocast(torch.device(device).type, dtype, enabled=dtype is not None)


def mmdet_step(model: Any, wrapper: Any, batch: dict, precision: str, guarded: bool) -> Step:
    """From a loader's batch to the update. The rate is 0, so that each step is the same work.

    Args:
        wrapper: A config's `optim_wrapper`, whose type is replaced.
        guarded: Use our wrapper, which skips a bad step, in place of stock's.
    """
    wrapper = copy.deepcopy(wrapper)
    if precision == 'float32':
        wrapper.type = 'GuardedOptimWrapper' if guarded else 'OptimWrapper'
        wrapper.pop('dtype', None)
    else:
        on_cpu = model.data_preprocessor.device.type == 'cpu'  # Stock's has no 16 bits there.
        wrapper.type = 'GuardedAmpOptimWrapper' if guarded or on_cpu else 'AmpOptimWrapper'
        wrapper.dtype = precision
    if wrapper.optimizer.type == 'AdamW':
        wrapper.optimizer.fused = True
    optimiser = build_optim_wrapper(model.train(), wrapper)
    for group in optimiser.param_groups:
        group['lr'] = 0.0
    return lambda: model.train_step(batch, optimiser)


def torchvision_detector(size: tuple[int, int], classes: int = 80, depth: int = 50) -> Any:
    """The same network, untrained: frozen norms, frozen stem and first stage, and P6 from C5."""
    backbone = resnet_fpn_backbone(
        backbone_name=f'resnet{depth}',
        weights=None,
        trainable_layers=3,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(2048 if depth >= 50 else 512, 256),
    )
    for name, value in backbone.named_buffers():
        if name.endswith('bn3.weight'):  # Or activations would outgrow float16.
            value.fill_(0.1)
    return RetinaNet(backbone, classes, min_size=size[0], max_size=size[1])


def torchvision_step(model: Any, batch: dict, device: str, precision: str) -> Step:
    """The same step for a `torchvision_detector`, which is given the channels-last layout."""
    model.train().to(device, memory_format=torch.channels_last)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, lr=0.0, fused=True)
    scaler = torch.amp.GradScaler(torch.device(device).type, enabled=precision == 'float16')

    def step() -> None:
        truth = [sample.gt_instances.to(device) for sample in batch['data_samples']]
        images = [image.to(device) / 255 for image in batch['inputs']]
        with autocast(device, precision):
            losses = model(images, [dict(boxes=t.bboxes, labels=t.labels) for t in truth])
        scaler.scale(losses['classification'] + losses['bbox_regression']).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()

    return step


def busy_seconds(work: Callable[[], Any]) -> float | None:
    """For how long a CUDA device runs kernels and copies for `work`. None if torch can't tell."""
    torch.cuda.synchronize()
    with torch.profiler.profile() as profiler:
        work()
        torch.cuda.synchronize()
    spans = [
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    return covered(spans) / 1e6 if spans else None


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the union of (start, end) spans."""
    total = 0.0
    reached = -float('inf')
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
