"""The pyramid's levels side by side on one map, so that a subnet runs once for them all.

A row or column of zeros lies between levels. It stands for a 3 x 3 convolution's zero padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Canvas:
    """A layout for levels of these (H, W) sizes: the first at the left, the rest stacked beside it.

    Attributes:
        size: The canvas's (H, W).
        gaps: (H, W) bool, the cells that belong to no level. That is about a ninth of them.
        source_anchor: For each anchor of the canvas, its index among the levels' anchors, or 0
            in a gap.
        in_gap: For each anchor of the canvas, whether it is in a gap.
    """

    def __init__(
        self, sizes: Sequence[Sequence[int]], anchors_per_cell: int, device: torch.device
    ) -> None:
        windows = _windows(sizes)
        height = max(rows.stop for rows, _ in windows)
        width = max(columns.stop for _, columns in windows)
        self.size = (height, width)

        canvas_cells = torch.arange(height * width, device=device).view(self.size)
        # For each of the levels' cells, in order, the cell of the canvas where it goes.
        self._destinations = torch.cat([canvas_cells[window].flatten() for window in windows])
        level_cells = torch.arange(len(self._destinations), device=device)
        # For each cell of the canvas, the levels' cell that it holds, or -1 in a gap.
        sources = torch.full((height * width,), -1, device=device)
        sources.index_copy_(0, self._destinations, level_cells)
        self.gaps = (sources < 0).view(self.size)

        anchor_in_cell = torch.arange(anchors_per_cell, device=device)
        first_anchors = sources[:, None] * anchors_per_cell
        source_anchors = (first_anchors + anchor_in_cell[None, :]).flatten()  # Negative in a gap.
        self.in_gap = source_anchors < 0
        self.source_anchor = source_anchors.clamp(min=0)

    def pack(self, levels: Sequence[Tensor]) -> Tensor:
        """The levels' (B, C, H, W) maps as one, channels-last."""
        cells = torch.cat([level.flatten(2).mT for level in levels], dim=1)  # (B, cells, C)
        batch_size, _, channels = cells.shape
        packed = cells.new_zeros(batch_size, self.gaps.numel(), channels)
        packed.index_copy_(1, self._destinations, cells)
        packed = packed.unflatten(1, self.size)  # (B, H, W, C)
        return packed.movedim(3, 1)

    def run(self, convs: Sequence[nn.Conv2d], x: Tensor) -> Tensor:
        """3 x 3 convs with ReLUs between them, on a packed map. The gaps' output means nothing."""
        for conv in convs[:-1]:
            x = conv(x)
            # The gaps must be 0 again for the next conv. Autograd need not record this step,
            # because the ReLU passes no gradient where its output is 0.
            x.detach().masked_fill_(self.gaps, 0)
            x = x.relu_()
        return convs[-1](x)


def _windows(sizes: Sequence[Sequence[int]]) -> list[tuple[slice, slice]]:
    """The rows and the columns of the canvas that each level takes."""
    first_height, first_width = sizes[0]
    windows = [(slice(0, first_height), slice(0, first_width))]
    left = first_width + 1
    top = 0
    for height, width in sizes[1:]:
        windows.append((slice(top, top + height), slice(left, left + width)))
        top += height + 1
    return windows
