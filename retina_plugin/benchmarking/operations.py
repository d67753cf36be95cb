"""Counting the operations that torch launches for a piece of work."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from retina_plugin.benchmarking.synthetic import synthetic_batch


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
