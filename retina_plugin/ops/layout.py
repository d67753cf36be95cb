"""Converting a subnet's output from a convolution's maps to rows, one for each anchor.

Rows are in MMDetection's order: by level, then by row and column of the map, then by anchor shape.
`width` is the number of values for each anchor: the classes, or 4 for a box.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Levels(NamedTuple):
    """Which of the pyramid's levels each anchor is on, for a loss that is summed level by level."""

    of_anchor: Tensor  # int8: each anchor's level.
    num_levels: int

    def rearranged(self, arrange: Callable[[Tensor], Tensor]) -> 'Levels':
        """The levels of the anchors after `arrange` has reshaped or indexed them."""
        return Levels(arrange(self.of_anchor), self.num_levels)

    def totals(self, values: Tensor) -> Tensor:
        """The (levels,) sums of `values`, which has the shape of `of_anchor`."""
        levels = torch.arange(self.num_levels, device=values.device)
        is_on_level = self.of_anchor.reshape(1, -1) == levels[:, None]  # (levels, anchors)
        return (values.reshape(1, -1) * is_on_level).sum(dim=1)


def as_rows(maps: Tensor, width: int) -> Tensor:
    """(B, anchors * width, H, W) maps as (B * H * W * anchors, width) rows."""
    by_cell = maps.permute(0, 2, 3, 1)  # (B, H, W, anchors * width)
    return by_cell.reshape(-1, width)


def anchor_counts(levels: Sequence[Tensor], width: int) -> list[int]:
    """How many anchors an image has on each of these (B, anchors * width, H, W) maps."""
    return [level[0].numel() // width for level in levels]


def join_levels(levels: Sequence[Tensor]) -> Tensor:
    """Each level's (B, K, H, W) map in one (B, K, cells, 1) map, channels-last."""
    if len(levels) == 1:
        return levels[0]
    cells = torch.cat([level.flatten(2).mT for level in levels], dim=1)  # (B, cells, K)
    return cells.mT.unsqueeze(3)


def rows_by_image(levels: Sequence[Tensor], width: int) -> Tensor:
    """Each level's (B, anchors * width, H, W) map in one (B, all anchors, width) tensor."""
    rows = as_rows(join_levels(levels), width)
    return rows.unflatten(0, (len(levels[0]), -1))


def marked_rows(maps: Tensor, marked: Tensor) -> Tensor:
    """From a (B, anchors * K, H, W) map, a row of K values for each anchor in a (B, N) mask."""
    batch_size, _, height, width = maps.shape
    marked = marked.view(batch_size, height, width, -1)  # (B, H, W, anchors)
    by_anchor = maps.unflatten(1, (marked.shape[3], -1))  # (B, anchors, K, H, W)
    values_last = by_anchor.permute(0, 3, 4, 1, 2)  # (B, H, W, anchors, K)
    return values_last[marked]
