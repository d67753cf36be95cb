"""The pyramid's levels side by side on one map, so that a subnet runs once for them all.

A row or column of zeros lies between levels, which is what a 3 x 3 convolution pads each with.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn


class Canvas:
    """Where levels of these (H, W) sizes go: the first at the left, and the rest stacked beside it.

    Attributes:
        gaps: (H, W) bool, the cells that belong to no level. That is about a ninth of them.
        anchor: For each anchor of the canvas, its index among the levels' anchors. 0 in a gap.
        in_gap: For each anchor of the canvas, whether it is in a gap.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], per_cell: int, device: torch.device) -> None:
        (height, width), rest = sizes[0], sizes[1:]
        tops = [0, *accumulate(rows + 1 for rows, _ in rest)]
        corners = [(0, 0), *((top, width + 1) for top in tops[:-1])]
        self.size = max(height, tops[-1] - 1), width + max((w + 1 for _, w in rest), default=0)
        cells = torch.arange(self.size[0] * self.size[1], device=device).view(self.size)
        self._places = torch.cat(
            [cells[y : y + h, x : x + w].flatten() for (y, x), (h, w) in zip(corners, sizes)]
        )
        order = torch.arange(len(self._places), device=device)
        source = torch.full_like(cells, -1).view(-1).index_copy_(0, self._places, order)
        self.gaps = (source < 0).view(self.size)
        anchor = (source[:, None] * per_cell + torch.arange(per_cell, device=device)).flatten()
        self.anchor, self.in_gap = anchor.clamp(min=0), anchor < 0

    def pack(self, levels: Sequence[Tensor]) -> Tensor:
        """The levels' (B, C, H, W) maps as one, channels-last."""
        cells = torch.cat([level.flatten(2).mT for level in levels], dim=1)
        packed = cells.new_zeros(len(cells), self.gaps.numel(), cells.shape[2])
        return packed.index_copy_(1, self._places, cells).unflatten(1, self.size).movedim(3, 1)

    def run(self, convs: Sequence[nn.Conv2d], x: Tensor) -> Tensor:
        """3 x 3 convs with ReLUs between them, on a packed map. The gaps' output means nothing."""
        for conv in convs[:-1]:
            x = conv(x)
            # Unknown to autograd, as the ReLU already passes no gradient where it gives 0.
            x.detach().masked_fill_(self.gaps, 0)
            x = x.relu_()
        return convs[-1](x)
