"""Where a network is faster in the channels-last memory layout, and where that layout is unsafe."""

from types import FunctionType

import torch
from torch import nn

from retina_plugin.ops.fast.paths import takes_gpu_path


def channels_last_trains_faster(device: torch.device) -> bool:
    """Whether a training step is faster in the channels-last layout.

    It is not on a CPU that has only AVX2, where oneDNN's backward pass is slower in that layout.
    """
    return takes_gpu_path(device) or torch.backends.cpu.get_cpu_capability() != 'AVX2'


def channels_last_faults(model: nn.Module, device: torch.device) -> list[str]:
    """The known faults of torch that would give `model` wrong gradients in channels-last."""
    if device.type == 'mps':  # pytorch issues 175189 and 188371.
        return ["batch norm has wrong gradients in that layout on Apple's GPU"]
    if not takes_gpu_path(device):
        return []
    return [  # pytorch issue 188344.
        f'the average pooling of {type(module).__name__} can have wrong gradients in that layout'
        for module in model.modules()
        if _may_pool_with_padding(module)
    ]


def _may_pool_with_padding(module: nn.Module) -> bool:
    if isinstance(module, nn.AvgPool2d):
        return bool(torch.tensor(module.padding).any())
    return _calls_avg_pool2d(type(module))


def _calls_avg_pool2d(cls: type) -> bool:
    """Whether any method of the class uses `avg_pool2d`, whose padding can't be read from here."""
    for base in cls.__mro__:
        for method in vars(base).values():
            if isinstance(method, FunctionType) and 'avg_pool2d' in method.__code__.co_names:
                return True
    return False
