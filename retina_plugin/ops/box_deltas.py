"""Boxes as offsets from their anchors, and their GIoU. MMDetection's versions stall a GPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import constant

_MAX_GROWTH = math.log(1000 / 16)  # MMDetection's limit on how far a box grows or shrinks.


def encode(
    anchors: Tensor, boxes: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """(N, 4) normalised dx, dy, log dw and log dh, from (N, 4) xyxy anchors and boxes."""
    anchor_size = anchors[:, 2:] - anchors[:, :2]
    box_size = boxes[:, 2:] - boxes[:, :2]
    centre_shift = ((boxes[:, :2] + boxes[:, 2:]) - (anchors[:, :2] + anchors[:, 2:])) * 0.5
    deltas = torch.cat([centre_shift / anchor_size, torch.log(box_size / anchor_size)], dim=1)
    if any(means):
        deltas = deltas - constant(means, deltas)
    return deltas / constant(stds, deltas)


def decode(
    anchors: Tensor, deltas: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """The (N, 4) xyxy boxes that `encode` would turn into `deltas`."""
    anchor_size = anchors[:, 2:] - anchors[:, :2]
    anchor_centre = (anchors[:, :2] + anchors[:, 2:]) * 0.5
    deltas = torch.addcmul(constant(means, deltas), deltas, constant(stds, deltas))
    shift, log_growth = deltas.chunk(2, dim=1)
    centre = anchor_centre + anchor_size * shift
    half_size = anchor_size * log_growth.clamp(-_MAX_GROWTH, _MAX_GROWTH).exp() * 0.5
    return torch.cat([centre - half_size, centre + half_size], dim=1)


class PairAreas(NamedTuple):
    """The (N,) areas that N pairs of boxes make together."""

    intersection: Tensor
    union: Tensor
    hull: Tensor  # Of the smallest box around both.

    def giou(self, eps: float) -> Tensor:
        """The generalised IoU (Rezatofighi et al., 2019)."""
        union = self.union.clamp(min=eps)
        hull = self.hull.clamp(min=eps)
        return self.intersection / union - (hull - union) / hull


def pair_areas(first: Tensor, second: Tensor) -> PairAreas:
    """Of two sets of (N, 4) xyxy boxes, row by row. One stack keeps a GPU's operations few."""
    # With x1 and y1 negated, the smaller of two edges is the inner one, on all four sides.
    outward = constant((-1.0, -1.0, 1.0, 1.0), first)
    first = first * outward
    second = second * outward
    inner = torch.minimum(first, second)
    outer = torch.maximum(first, second)
    boxes = torch.stack([first, second, inner, outer])

    sizes = boxes.unflatten(2, (2, 2)).sum(dim=2)  # (-x1, -y1) + (x2, y2)
    # As in MMDetection, only the inner and the outer box are kept from having a negative size.
    least_size = constant((-math.inf, -math.inf, 0.0, 0.0), sizes)
    widths, heights = sizes.clamp(min=least_size[:, None, None]).unbind(2)
    first_area, second_area, intersection, hull = (widths * heights).unbind(0)
    return PairAreas(intersection, first_area + second_area - intersection, hull)
