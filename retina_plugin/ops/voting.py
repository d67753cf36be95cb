"""Letting nearby anchors vote on each one's box and scores, before NMS.

Several anchors learn each object, and their errors partly cancel. Box voting (Gidaris and
Komodakis, 2015) uses that after NMS, among all pairs. Here an anchor hears only from its
neighbours, so the work is linear, no threshold or cap changes the result, and it can be exported.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = 6  # The power of the IoU in a vote's weight. A box on the next object counts for ~0.
_DOUBT = 2.0  # How many votes of an anchor's own weight stand against it.
_ODDS = 1.75  # Gives back what that takes from an object with the usual support.
_FLOOR = 1e-3  # Added to a voter's score, as runtimes round a sigmoid roughly near 0.


def vote(
    logits: Sequence[Tensor], boxes: Sequence[Tensor], sizes: Sequence[Sequence[int]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each level's (B, H * W * A, C) logits and (B, H * W * A, 4) xyxy boxes, after the vote.

    An anchor's voters are those of its shape in 3 x 3 cells around it, on its own level and the two
    next to it. Each weighs its best score times IoU^6 with the anchor's box, which becomes their
    mean. If they weigh n times as much as the anchor alone, its scores are multiplied by
    n / (n + 2), and their odds then by 1.75.

    Args:
        sizes: Each level's (H, W).
    """
    voters = _voters(sizes, logits[0].device)
    before, flat = torch.cat([*logits], dim=1), torch.cat([*boxes], dim=1)
    own = torch.cat([flat, before.amax(dim=2, keepdim=True).sigmoid() + _FLOOR], dim=2)
    images = flat.shape[0]
    own = own.reshape(images, voters.shape[1], -1, 5).permute(3, 0, 2, 1)  # (5, B, A, cells)
    heard = F.pad(own, (1, 0))[..., voters]  # (5, B, A, 27, cells)
    weights = _iou(own[:, :, :, None], heard) ** _SHARPNESS * heard[4]
    total = torch.maximum(weights.sum(dim=2), own[4])  # A box with no area has no IoU with itself.
    shift = ((heard[:4] - own[:4, :, :, None]) * weights).sum(dim=3) / total
    moved = flat + shift.permute(1, 3, 2, 0).flatten(1, 2)

    support = (total / own[4]).transpose(1, 2).flatten(1)[..., None]
    kept, lost = (support / (support + _DOUBT)).log(), (_DOUBT / (support + _DOUBT)).log()
    # The logit of a score times the share that is kept, with no overflow at either end.
    after = kept - lost - F.softplus(-before - lost) + math.log(_ODDS)
    ends = [0, *itertools.accumulate(level.shape[1] for level in logits)]
    levels = [slice(*pair) for pair in itertools.pairwise(ends)]
    return [after[:, level] for level in levels], [moved[:, level] for level in levels]


def _voters(sizes: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """(27, cells) places among all levels' cells, counted from 1. 0 is nobody."""
    starts = [*itertools.accumulate((height * width for height, width in sizes), initial=1)]
    steps = torch.tensor([[-1], [0], [1]], device=device)

    def around(length: Any, other: Any) -> tuple[Tensor, Tensor]:
        places = torch.arange(length, device=device) * other
        places = torch.div(places, length, rounding_mode='trunc') + steps
        return places, ((places >= 0) & (places < other)).long()

    def table(level: int, other: int) -> Tensor:
        (rows, has_row), (columns, has_column) = map(around, sizes[level], sizes[other])
        places = (starts[other] + rows * sizes[other][1])[:, None, :, None] + columns[:, None]
        return (places * has_row[:, None, :, None] * has_column[:, None]).reshape(9, -1)

    tables = []
    for level in range(len(sizes)):
        others = range(max(level - 1, 0), min(level + 2, len(sizes)))
        found = torch.cat([table(level, other) for other in others])
        tables.append(F.pad(found, (0, 0, 0, 9 * (3 - len(others)))))
    return torch.cat(tables, dim=1)


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes whose x1, y1, x2 and y2 lie along the first axis."""
    unit = (first[2:4] - first[:2]).clamp(min=1e-3)

    def area(low: Tensor, high: Tensor) -> Tensor:
        """As a share of the first box's. In pixels it would overflow a runtime's float16."""
        sides = (high - low).clamp(min=0) / unit
        return sides[0] * sides[1]

    shared = area(torch.maximum(first[:2], second[:2]), torch.minimum(first[2:4], second[2:4]))
    return shared / (1 + area(second[:2], second[2:4]) - shared)
