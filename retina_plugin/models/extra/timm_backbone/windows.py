"""Reading a map in overlapping windows of one size, and blending what each gives.

Lengths are worked out by slicing tensors of indices. Python's own arithmetic, `min` and `max`
would be fixed in an exported graph, which could then take only one image size.
"""

import torch
from torch import Tensor


class Windows:
    """Windows that overlap by a quarter or more, and cover a grid of cells.

    A map that is cut or joined may be finer than the grid, with `per_cell` positions along each
    side of a cell.

    Args:
        grid: The grid's rows and columns.
        window: A window's rows and columns. A window is never larger than the grid.
    """

    def __init__(
        self, grid: tuple[int, int], window: tuple[int, int], device: torch.device
    ) -> None:
        self._rows = torch.arange(grid[0], device=device)
        self._columns = torch.arange(grid[1], device=device)
        self._window_rows = _cells_by_window(self._rows, window[0])
        self._window_columns = _cells_by_window(self._columns, window[1])

    def cut(self, maps: Tensor, per_cell: int = 1) -> Tensor:
        """(B, C, H, W) to (B * windows, C, h, w)."""
        window_rows = _positions_in(self._window_rows, per_cell)
        window_columns = _positions_in(self._window_columns, per_cell)
        windows_down, height = window_rows.shape
        windows_across, width = window_columns.shape
        channels = int(maps.shape[1])

        maps = maps.index_select(2, window_rows.flatten())
        maps = maps.index_select(3, window_columns.flatten())
        maps = maps.reshape(-1, channels, windows_down, height, windows_across, width)
        windows = maps.permute(0, 2, 4, 1, 3, 5)  # (B, down, across, C, h, w)
        return windows.reshape(-1, channels, height, width)

    def join(self, windows: Tensor, channels: int, per_cell: int = 1) -> Tensor:
        """Undo `cut`. A position counts most in the window whose middle is nearest."""
        window_rows = _positions_in(self._window_rows, per_cell)
        window_columns = _positions_in(self._window_columns, per_cell)
        row_weights = _blending(_positions_in(self._rows, per_cell), window_rows)
        column_weights = _blending(_positions_in(self._columns, per_cell), window_columns)
        windows_down = window_rows.shape[0]
        windows_across = window_columns.shape[0]

        _, window_channels, height, width = windows.shape
        windows = windows.reshape(-1, windows_down, windows_across, window_channels, height, width)
        side_by_side = windows.permute(0, 3, 1, 4, 2, 5)  # (B, C, down, h, across, w)
        total_height = row_weights.shape[1]  # down * h
        total_width = column_weights.shape[1]  # across * w
        side_by_side = side_by_side.reshape(-1, channels, total_height, total_width)
        rows_blended = row_weights.to(windows.dtype) @ side_by_side  # (B, C, H, across * w)
        return rows_blended @ column_weights.to(windows.dtype).T


def shortfall(length: int, wanted: int) -> int:
    """`max(wanted - length, 0)`, in a form that an exported graph works out for each image."""
    missing = torch.arange(wanted)[length:]
    return missing.shape[0]


def _cells_by_window(cells: Tensor, side: int) -> Tensor:
    """(windows, side): which of the `cells` 0, 1, 2... of one axis each window covers."""
    offsets = cells[:side]
    last_window = cells[-side:]
    last_start = last_window[:1]

    # Windows must overlap by a quarter, so a step is at most three quarters of a window.
    longest_step = max(side * 3 // 4, 1)
    starts_before_last = cells[:-side]  # Empty if one window covers the axis.
    steps = _ceil_div_length(starts_before_last, longest_step)  # The fewest to the last window.

    # The windows' starts are spread evenly: an integer linspace(0, last_start, steps + 1).
    window_indices = cells[: steps + 1]
    last_index = window_indices[-1:]
    starts = window_indices * last_start // last_index.clamp(min=1)
    return starts[:, None] + offsets[None, :]


def _ceil_div_length(values: Tensor, divisor: int) -> int:
    """`ceil(len(values) / divisor)`, in a form that an exported graph works out for each image."""
    return values[::divisor].shape[0]


def _positions_in(cells: Tensor, per_cell: int) -> Tensor:
    """(..., N) cells to the (..., N * per_cell) positions that they hold in a finer map."""
    if per_cell == 1:
        return cells
    offsets = torch.arange(per_cell, device=cells.device)
    positions = cells.unsqueeze(-1) * per_cell + offsets
    return positions.flatten(cells.dim() - 1)


def _blending(positions: Tensor, by_window: Tensor) -> Tensor:
    """The (positions, windows * side) matrix that averages the windows along one axis.

    Args:
        positions: 0, 1, 2... along the whole axis.
        by_window: (windows, side), the positions that each window covers.
    """
    offsets = by_window[0]  # The first window starts at 0.
    side = offsets[-1:] + 1  # The window's length, as a tensor.
    distance_to_edge = torch.minimum(offsets + 1, side - offsets)
    weight_by_offset = distance_to_edge.float().square()

    is_same_position = positions[:, None, None] == by_window[None]  # (positions, windows, side)
    weights = (is_same_position * weight_by_offset).flatten(1)
    return weights / weights.sum(dim=1, keepdim=True)
