"""Boxes as offsets from their anchors. MMDetection's encoder stalls a GPU on every call."""

import torch
from torch import Tensor

from retina_plugin.ops.constants import constant


def encode(
    anchors: Tensor, boxes: Tensor, means: tuple[float, ...], stds: tuple[float, ...]
) -> Tensor:
    """(N, 4) normalised dx, dy, log dw and log dh, from (N, 4) xyxy anchors and boxes."""
    size = anchors[:, 2:] - anchors[:, :2]
    shift = (boxes[:, :2] + boxes[:, 2:]) * 0.5 - (anchors[:, :2] + anchors[:, 2:]) * 0.5
    deltas = torch.cat([shift / size, torch.log((boxes[:, 2:] - boxes[:, :2]) / size)], dim=1)
    return (deltas - constant(means, deltas)) / constant(stds, deltas)
