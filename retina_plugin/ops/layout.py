"""A subnet's output as maps, as a convolution gives it, and as rows, one for each anchor.

Rows are in MMDetection's order: by level, then by row and column of the map, then by shape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_rows(maps: Tensor, width: int) -> Tensor:
    """(B, anchors * width, H, W) maps as (B * H * W * anchors, width) rows."""
    return maps.permute(0, 2, 3, 1).reshape(-1, width)


def join_levels(levels: Sequence[Tensor]) -> Tensor:
    """Each level's (B, K, H, W) map in one (B, K, cells, 1) map, channels-last."""
    if len(levels) == 1:
        return levels[0]
    cells = torch.cat([level.flatten(2).mT for level in levels], dim=1)
    return cells.mT.unsqueeze(3)


def rows_by_image(levels: Sequence[Tensor], width: int) -> Tensor:
    """Each level's (B, anchors * width, H, W) map in one (B, all anchors, width) tensor."""
    rows = as_rows(join_levels(levels), width)
    return rows.unflatten(0, (len(levels[0]), -1))
