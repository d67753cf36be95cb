"""Reading a map in overlapping windows of one size, and blending what each gives.

The arithmetic is on tensors, so that an exported graph takes any size.
"""

import torch
from torch import Tensor


class Windows:
    """Windows of `size` cells, overlapping by a quarter or more, on a grid of `shape` cells.

    The maps that are cut and joined may have `detail` places along each side of a cell.
    """

    def __init__(self, shape: tuple[int, int], size: tuple[int, int], device: torch.device) -> None:
        self._cells = [torch.arange(length, device=device) for length in shape]
        self._covered = [_cover(cells, side) for cells, side in zip(self._cells, size)]

    def cut(self, x: Tensor, detail: int = 1) -> Tensor:
        """(B, C, H, W) to (B * windows, C, h, w)."""
        down, across = (_finer(each, detail) for each in self._covered)
        channels = int(x.shape[1])
        x = x.index_select(2, down.flatten()).index_select(3, across.flatten())
        x = x.reshape(-1, channels, *down.shape, *across.shape).permute(0, 2, 4, 1, 3, 5)
        return x.reshape(-1, channels, down.shape[1], across.shape[1])

    def join(self, x: Tensor, channels: int, detail: int = 1) -> Tensor:
        """Undo `cut`. A place counts most in the window whose middle is nearest."""
        down, across = (_finer(each, detail) for each in self._covered)
        rows, columns = (_finer(each, detail) for each in self._cells)
        blend_down, blend_across = _blend(rows, down), _blend(columns, across)
        x = x.reshape(-1, down.shape[0], across.shape[0], *x.shape[1:]).permute(0, 3, 1, 4, 2, 5)
        x = x.reshape(-1, channels, blend_down.shape[1], blend_across.shape[1])
        return blend_down.to(x.dtype) @ x @ blend_across.to(x.dtype).T


def _cover(places: Tensor, side: int) -> Tensor:
    """The (N, side) places in each window along an axis."""
    within, last = places[:side], places[-side:][:1]
    order = places[: places[: -side : max(side * 3 // 4, 1)].shape[0] + 1]
    return (order * last // order[-1:].clamp(min=1))[:, None] + within


def _finer(cells: Tensor, detail: int) -> Tensor:
    if detail == 1:
        return cells
    places = cells.unsqueeze(-1) * detail + torch.arange(detail, device=cells.device)
    return places.flatten(cells.dim() - 1)


def _blend(places: Tensor, covered: Tensor) -> Tensor:
    """The (places, N * side) matrix that blends windows back along an axis."""
    within = covered[0]
    weights = torch.minimum(within + 1, within[-1:] + 1 - within).float().square()
    blend = ((places[:, None, None] == covered) * weights).flatten(1)
    return blend / blend.sum(dim=1, keepdim=True)
