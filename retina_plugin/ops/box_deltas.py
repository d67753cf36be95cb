"""Boxes as offsets from their anchors. MMDetection's versions stall a GPU on every call."""

import math

import torch
from torch import Tensor

from retina_plugin.ops.constants import constant

_MAX_GROWTH = math.log(1000 / 16)  # MMDetection's limit on how far a box grows or shrinks.


def encode(
    anchors: Tensor, boxes: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """(N, 4) normalised dx, dy, log dw and log dh, from (N, 4) xyxy anchors and boxes."""
    size = anchors[:, 2:] - anchors[:, :2]
    shift = (boxes[:, :2] + boxes[:, 2:]) * 0.5 - (anchors[:, :2] + anchors[:, 2:]) * 0.5
    deltas = torch.cat([shift / size, torch.log((boxes[:, 2:] - boxes[:, :2]) / size)], dim=1)
    return (deltas - constant(means, deltas)) / constant(stds, deltas)


def decode(
    anchors: Tensor, deltas: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """The (N, 4) xyxy boxes that `encode` would turn into `deltas`."""
    size = anchors[:, 2:] - anchors[:, :2]
    shift, growth = (deltas * constant(stds, deltas) + constant(means, deltas)).chunk(2, dim=1)
    centre = (anchors[:, :2] + anchors[:, 2:]) * 0.5 + size * shift
    half = size * growth.clamp(-_MAX_GROWTH, _MAX_GROWTH).exp() * 0.5
    return torch.cat([centre - half, centre + half], dim=1)


def giou(first: Tensor, second: Tensor, eps: float) -> Tensor:
    """The (N,) generalised IoU (Rezatofighi et al., 2019) of each pair of (N, 4) xyxy boxes."""
    (low, high), (other_low, other_high) = first.chunk(2, dim=1), second.chunk(2, dim=1)
    sides = torch.stack(
        [
            high - low,
            other_high - other_low,
            (high.minimum(other_high) - low.maximum(other_low)).clamp(min=0),
            (high.maximum(other_high) - low.minimum(other_low)).clamp(min=0),
        ]
    )
    area, other_area, shared, hull = torch.mul(*sides.unbind(2)).unbind(0)
    union, hull = (area + other_area - shared).clamp(min=eps), hull.clamp(min=eps)
    return shared / union - (hull - union) / hull
