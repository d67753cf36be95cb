"""Small constant tensors that are copied to a device once, since each copy stalls a GPU."""

from functools import lru_cache

import torch
from torch import Tensor


def constant(values: tuple[float, ...], like: Tensor) -> Tensor:
    """`values` on the device of `like`, in float32 or wider. It is shared: never write to it."""
    return _cached(values, _wide_dtype(like), like.device)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in float32, unless it is float64 already."""
    return tensor.to(_wide_dtype(tensor))


# The cache is bounded, because a schedule for a setting such as alpha gives new values every step.
@lru_cache(maxsize=1024)
def _cached(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training can't use a tensor of inference mode.
        return torch.tensor(values, dtype=dtype, device=device)


def _wide_dtype(like: Tensor) -> torch.dtype:
    return torch.float64 if like.dtype == torch.float64 else torch.float32
