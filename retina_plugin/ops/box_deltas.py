"""Boxes as offsets from their anchors, and their GIoU. MMDetection's versions stall a GPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import constant

_MAX_LOG_GROWTH = math.log(1000 / 16)  # MMDetection's limit on how far a box grows or shrinks.


def encode(
    anchors: Tensor, boxes: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """(N, 4) normalised dx, dy, log dw and log dh, from (N, 4) xyxy anchors and boxes."""
    anchor_size = anchors[:, 2:] - anchors[:, :2]
    box_size = boxes[:, 2:] - boxes[:, :2]
    twice_box_centre = boxes[:, :2] + boxes[:, 2:]
    twice_anchor_centre = anchors[:, :2] + anchors[:, 2:]
    centre_shift = (twice_box_centre - twice_anchor_centre) * 0.5
    shift = centre_shift / anchor_size
    log_growth = torch.log(box_size / anchor_size)
    deltas = torch.cat([shift, log_growth], dim=1)
    if any(means):
        deltas = deltas - constant(means, deltas)
    return deltas / constant(stds, deltas)


def decode(
    anchors: Tensor, deltas: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """The (N, 4) xyxy boxes that `encode` would turn into `deltas`."""
    anchor_size = anchors[:, 2:] - anchors[:, :2]
    anchor_centre = (anchors[:, :2] + anchors[:, 2:]) * 0.5
    # means + deltas * stds
    deltas = torch.addcmul(constant(means, deltas), deltas, constant(stds, deltas))
    shift, log_growth = deltas.chunk(2, dim=1)
    centre = anchor_centre + anchor_size * shift
    growth = log_growth.clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp()
    half_size = anchor_size * growth * 0.5
    return torch.cat([centre - half_size, centre + half_size], dim=1)


class PairAreas(NamedTuple):
    """The (N,) areas that N pairs of boxes make together."""

    intersection: Tensor
    union: Tensor
    hull: Tensor  # The area of the smallest box around both.

    def giou(self, eps: float) -> Tensor:
        """The generalised IoU (Rezatofighi et al., 2019)."""
        union = self.union.clamp(min=eps)
        hull = self.hull.clamp(min=eps)
        return self.intersection / union - (hull - union) / hull


def pair_areas(first: Tensor, second: Tensor) -> PairAreas:
    """The areas of two sets of (N, 4) xyxy boxes, paired row by row.

    Four boxes are measured for each pair: the first, the second, their intersection (inner) and
    their hull (outer). They are stacked, so that a GPU measures all four in the same operations.
    """
    # With x1 and y1 negated, the smaller of two edges is the inner one, on all four sides.
    outward = constant((-1.0, -1.0, 1.0, 1.0), first)
    first = first * outward
    second = second * outward
    inner = torch.minimum(first, second)
    outer = torch.maximum(first, second)
    boxes = torch.stack([first, second, inner, outer])  # (4 boxes, N, 4 edges)

    signed_corners = boxes.unflatten(2, (2, 2))  # (-x1, -y1) and (x2, y2)
    # width = -x1 + x2, and height = -y1 + y2. One sum takes fewer operations than adding slices.
    sizes = signed_corners.sum(dim=2)  # (4 boxes, N, 2)
    # As in MMDetection, only the inner and the outer box are kept from having a negative size.
    # These are the lower bounds for (first, second, inner, outer).
    min_size_by_box = constant((-math.inf, -math.inf, 0.0, 0.0), sizes)
    sizes = sizes.clamp(min=min_size_by_box[:, None, None])
    widths, heights = sizes.unbind(2)
    areas = widths * heights
    first_area, second_area, intersection, hull = areas.unbind(0)
    union = first_area + second_area - intersection
    return PairAreas(intersection, union, hull)
