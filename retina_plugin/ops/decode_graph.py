"""MMDetection's decoding of an anchor head, with no step whose shape depends on the scores.

Stock decoding filters by score and loops over images, so it can't be exported. Here every level
gives a fixed number of rows, and anchors are worked out from the chosen indices, not from a grid.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NO_LABEL = -1  # Marks a row that only fills the output up. Its score and box are 0.
_NEVER = -1e30  # A logit below any that a network gives.
_MAX_LOG_SCALE = math.log(1000 / 16)  # MMDetection's limit on how far a box grows or shrinks.


class Candidates(NamedTuple):
    """(N, K, 4) xyxy boxes, with (N, K) scores and labels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


class TopCandidates(nn.Module):
    """Each level's `per_level` highest (anchor, class) pairs, as boxes.

    Args:
        base_anchors: For each level, the (A, 4) xyxy anchors of the cell at the origin.
        strides: For each level, the (x, y) distance between cells in pixels.
        means, stds: What undoes the normalisation of the four box deltas.
    """

    def __init__(
        self,
        base_anchors: Sequence[Tensor],
        strides: Sequence[tuple[int, int]],
        means: Sequence[float],
        stds: Sequence[float],
        num_classes: int,
        per_level: int,
    ) -> None:
        super().__init__()
        self.base_anchors = [anchors.float() for anchors in base_anchors]
        self.strides = list(strides)
        self.means, self.stds = torch.tensor(means).float(), torch.tensor(stds).float()
        self.num_classes, self.per_level = num_classes, per_level

    def forward(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        strides: Sequence[tuple[int, int]] | None = None,
    ) -> Candidates:
        """Decode each level's (N, A * C, H, W) logits and (N, A * 4, H, W) deltas.

        Give `strides` for anchors whose spacing depends on the input's size.
        """
        by_level = zip(logits, deltas, self.base_anchors, strides or self.strides)
        levels = [self._level(*each) for each in by_level]
        return Candidates(*(torch.cat(parts, dim=1) for parts in zip(*levels)))

    def _level(
        self, logits: Tensor, deltas: Tensor, base: Tensor, stride: tuple[int, int]
    ) -> Candidates:
        batch, _, _, width = logits.shape
        # Padding lets a small image, whose level has too few anchors, take the same path.
        flat = F.pad(logits.permute(0, 2, 3, 1).flatten(1), (0, self.per_level), value=_NEVER)
        best, index = flat.topk(self.per_level, dim=1)
        real = best > _NEVER
        index = torch.where(real, index, 0)
        anchor = _divide(index, self.num_classes)
        cell = _divide(anchor, len(base))
        row = _divide(cell, width)
        shift = torch.stack([(cell - row * width) * stride[0], row * stride[1]], dim=2).float()
        corners = base[anchor - cell * len(base)]
        centre = (corners[..., :2] + corners[..., 2:]) / 2 + shift
        size = corners[..., 2:] - corners[..., :2]

        deltas = deltas.permute(0, 2, 3, 1).reshape(batch, -1, 4)
        deltas = deltas.gather(1, anchor[..., None].expand(-1, -1, 4)) * self.stds + self.means
        centre = centre + size * deltas[..., :2]
        half = size * deltas[..., 2:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() / 2
        return Candidates(
            boxes=torch.cat([centre - half, centre + half], dim=2) * real[..., None].float(),
            scores=best.sigmoid() * real.float(),
            labels=torch.where(real, index - anchor * self.num_classes, NO_LABEL),
        )


def _divide(index: Tensor, by: int) -> Tensor:
    # For indices this is `//`, without the steps that an exported `//` spends on negative numbers.
    return torch.div(index, by, rounding_mode='trunc')
