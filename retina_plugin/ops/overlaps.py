"""Which boxes overlap which anchors, by the full matrix: readable, and free of host syncs.

The arithmetic follows MMDetection's step for step, so that equal IoUs tie in both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import widen

NO_BOX = -1

# Boxes and anchors are passed as "columns": x1, y1, x2, y2 and area, as five tensors of one shape.
# The five are often stacked on a first axis.
Columns = Tensor | Sequence[Tensor]
X1, Y1, X2, Y2, AREA = range(5)
TOP_LEFT = slice(0, 2)
BOTTOM_RIGHT = slice(2, 4)
CORNERS = slice(0, 4)


class Overlaps(NamedTuple):
    """What the matching rules need to know, each of shape (..., anchors)."""

    iou: Tensor  # The best IoU with any box.
    best_box: Tensor  # The first box with that IoU. Valid where it reaches the object threshold.
    # The box whose highest IoU is with this anchor, or NO_BOX. Among several, the highest index.
    claimant: Tensor


def as_columns(boxes: Tensor) -> Tensor:
    """(..., 4) xyxy to (5, ...). A box with no finite, positive size then overlaps nothing."""
    corners = widen(boxes).movedim(-1, 0)
    size = corners[BOTTOM_RIGHT] - corners[TOP_LEFT]
    area = size[0] * size[1]
    is_valid = (size.amin(dim=0) > 0) & (area < torch.inf)
    columns = torch.cat([corners, area[None]])
    return torch.where(is_valid, columns, 0)


def centres_of(columns: Tensor) -> Tensor:
    """The (2, ...) x and y of (5, ...) columns."""
    return (columns[TOP_LEFT] + columns[BOTTOM_RIGHT]) / 2


def intersection(a: Columns, b: Columns) -> Tensor:
    """The shared area of two sets of columns, broadcast against each other."""
    width = _shared_length(a[X1], a[X2], b[X1], b[X2])
    height = _shared_length(a[Y1], a[Y2], b[Y1], b[Y2])
    return width.mul_(height)


def _shared_length(a_start: Tensor, a_end: Tensor, b_start: Tensor, b_end: Tensor) -> Tensor:
    """The length by which two intervals overlap. It works in place, as these tensors are large."""
    length = torch.minimum(a_end, b_end)
    length -= torch.maximum(a_start, b_start)
    return length.clamp_(min=0)


def iou(a: Columns, b: Columns) -> Tensor:
    """Intersection over union of two sets of columns, broadcast against each other."""
    shared = intersection(a, b)
    union = a[AREA] + b[AREA]
    union -= shared
    return shared.div_(union.clamp_(min=1e-6))


def best_overlaps(matrix: Tensor, claim_iou: float, claim_ties: bool) -> Overlaps:
    """Each anchor's best IoU, best box and claimant, from a (..., boxes, anchors) matrix of IoUs.

    A box claims its best anchors (all of them with `claim_ties`, else the first) if their IoU is
    above 0 and at least `claim_iou`.
    """
    box_count, anchor_count = matrix.shape[-2:]
    best_iou_of_box, best_anchor = matrix.max(dim=-1, keepdim=True)
    if claim_ties:
        claims = matrix == best_iou_of_box
    else:
        claims = torch.arange(anchor_count, device=matrix.device) == best_anchor
    if claim_iou > 0:
        claims &= best_iou_of_box >= claim_iou
    else:
        claims &= best_iou_of_box > 0

    box_indices = torch.arange(box_count, device=matrix.device, dtype=torch.int32)
    claimant = torch.where(claims, box_indices[:, None], NO_BOX).amax(dim=-2)
    best_iou, best_box = matrix.max(dim=-2)
    return Overlaps(best_iou, best_box, claimant.long())
