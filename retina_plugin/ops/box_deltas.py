"""Boxes as offsets from their anchors. MMDetection's versions stall a GPU on every call."""

import math

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import constant

_MAX_GROWTH = math.log(1000 / 16)  # MMDetection's limit on how far a box grows or shrinks.


def encode(
    anchors: Tensor, boxes: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """(N, 4) normalised dx, dy, log dw and log dh, from (N, 4) xyxy anchors and boxes."""
    size = anchors[:, 2:] - anchors[:, :2]
    shift = ((boxes[:, :2] + boxes[:, 2:]) - (anchors[:, :2] + anchors[:, 2:])) * 0.5
    deltas = torch.cat([shift / size, torch.log((boxes[:, 2:] - boxes[:, :2]) / size)], dim=1)
    if any(means):
        deltas = deltas - constant(means, deltas)
    return deltas / constant(stds, deltas)


def decode(
    anchors: Tensor, deltas: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """The (N, 4) xyxy boxes that `encode` would turn into `deltas`."""
    size = anchors[:, 2:] - anchors[:, :2]
    shift, growth = constant(means, deltas).addcmul(deltas, constant(stds, deltas)).chunk(2, dim=1)
    centre = (anchors[:, :2] + anchors[:, 2:]) * 0.5 + size * shift
    half = size * growth.clamp(-_MAX_GROWTH, _MAX_GROWTH).exp() * 0.5
    return torch.cat([centre - half, centre + half], dim=1)


def shared_areas(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The (N,) areas of the intersection, union and hull of each pair of (N, 4) xyxy boxes."""
    # With x1 and y1 negated, the smaller of each value is the inner edge, and the larger the outer.
    outward = constant((-1.0, -1.0, 1.0, 1.0), first)
    first, second = first * outward, second * outward
    edges = torch.stack([first, second, first.minimum(second), first.maximum(second)])
    sides = edges.unflatten(2, (2, 2)).sum(dim=2)
    sides = sides.clamp(min=constant((-math.inf, -math.inf, 0.0, 0.0), sides)[:, None, None])
    area, other_area, shared, hull = torch.mul(*sides.unbind(2)).unbind(0)
    return shared, area + other_area - shared, hull


def giou(shared: Tensor, union: Tensor, hull: Tensor, eps: float) -> Tensor:
    """The generalised IoU (Rezatofighi et al., 2019), from `shared_areas`."""
    union, hull = union.clamp(min=eps), hull.clamp(min=eps)
    return shared / union - (hull - union) / hull
