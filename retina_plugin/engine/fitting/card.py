"""What the choices need to know of a GPU."""

import gc
from collections.abc import Callable

import torch
from mmengine.device import get_device

from retina_plugin.compat.training import fastest_precision


class Card:
    """The CUDA device that this process is using."""

    device = 'cuda'

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name()

    @property
    def fastest_precision(self) -> str:
        return fastest_precision(self.device)

    @property
    def has_tensor_cores(self) -> bool:
        return self.fastest_precision != 'float32'

    def usable_memory(self) -> int:
        """The bytes that are free, or that this process already holds."""
        free, _ = torch.cuda.mem_get_info()
        return free + torch.cuda.memory_reserved()

    def peak_memory(self, work: Callable[[], object]) -> int:
        """The most bytes that tensors take up during `work`."""
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()

    def tidy(self) -> None:
        """Give back the memory of tensors that nothing uses."""
        gc.collect()
        torch.cuda.empty_cache()


def current_card() -> Card | None:
    """None unless MMEngine is working on a CUDA device."""
    return Card() if get_device() == 'cuda' else None
