"""Which boxes overlap which anchors, by the full matrix: readable, and free of host syncs.

Boxes and anchors travel as columns: five rows of x1, y1, x2, y2 and area. The arithmetic follows
MMDetection's step for step, so that equal IoUs tie in both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import widen

NONE = -1
Columns = Tensor | Sequence[Tensor]


class Overlaps(NamedTuple):
    """What the matching rules need to know, each of shape (..., anchors)."""

    iou: Tensor  # The best IoU with any box.
    nearest: Tensor  # The first box with that IoU. Valid where it reaches the object threshold.
    claimant: Tensor  # The last box for which this anchor is a best one, or NONE.


def columns(boxes: Tensor) -> Tensor:
    """(..., 4) xyxy to (5, ...). A box with no finite, positive size then meets nothing."""
    corners = widen(boxes).movedim(-1, 0)
    sides = corners[2:] - corners[:2]
    area = sides[0] * sides[1]
    sound = (sides.amin(dim=0) > 0) & (area < torch.inf)
    return torch.where(sound, torch.cat([corners, area[None]]), 0)


def intersection(a: Columns, b: Columns) -> Tensor:
    """The shared area of two sets of columns, broadcast against each other."""
    width = torch.minimum(a[2], b[2]).sub_(torch.maximum(a[0], b[0])).clamp_(min=0)
    height = torch.minimum(a[3], b[3]).sub_(torch.maximum(a[1], b[1])).clamp_(min=0)
    return width.mul_(height)


def iou(a: Columns, b: Columns) -> Tensor:
    """Intersection over union of two sets of columns, broadcast against each other."""
    shared = intersection(a, b)
    return shared.div_((a[4] + b[4]).sub_(shared).clamp_(min=1e-6))


def best_overlaps(matrix: Tensor, claim_iou: float, ties: bool) -> Overlaps:
    """What a (..., boxes, anchors) matrix of IoUs comes to for each anchor.

    A box claims its best anchors (all of them with `ties`, else the first) if their IoU is above
    0 and at least `claim_iou`.
    """
    best, first = matrix.max(dim=-1, keepdim=True)
    if ties:
        claims = matrix == best
    else:
        claims = torch.arange(matrix.shape[-1], device=matrix.device) == first
    claims &= best >= claim_iou if claim_iou > 0 else best > 0
    index = torch.arange(matrix.shape[-2], device=matrix.device, dtype=torch.int32)
    claimant = torch.where(claims, index[:, None], NONE).amax(dim=-2)
    return Overlaps(*matrix.max(dim=-2), claimant.long())
