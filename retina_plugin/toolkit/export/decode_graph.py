"""MMDetection's decoding of an anchor head, with no step whose shape depends on the scores.

Stock decoding filters by score and loops over images, so it can't be exported. Here the best are
taken in a fixed number of rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retina_plugin.ops.extra.voting import vote
from retina_plugin.runtime.onnx_network import NO_LABEL

TOP_K = 3840  # The most that TensorRT lets one TopK give.
_NEVER = -1.0  # A score below any that a network gives.
_MAX_LOG_SCALE = math.log(1000 / 16)  # MMDetection's limit on how far a box grows or shrinks.


class Candidates(NamedTuple):
    """(N, K, 4) xyxy boxes, with (N, K) scores and labels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


class TopCandidates(nn.Module):
    """Each level's `per_level` highest (anchor, class) pairs, as boxes.

    Over `TOP_K`, that many are taken from all the levels together, best first: a crowd is mostly
    on one.

    Args:
        base_anchors: For each level, the (A, 4) xyxy anchors of the cell at the origin.
        strides: For each level, the (x, y) distance between cells in pixels.
        means, stds: What undoes the normalisation of the four box deltas.
        voting: As the head's.
    """

    def __init__(
        self,
        base_anchors: Sequence[Tensor],
        strides: Sequence[tuple[int, int]],
        means: Sequence[float],
        stds: Sequence[float],
        num_classes: int,
        per_level: int,
        voting: bool = False,
    ) -> None:
        super().__init__()
        self.base_anchors = [anchors.float() for anchors in base_anchors]
        self.strides = list(strides)
        self.means = torch.tensor(means).float()
        self.stds = torch.tensor(stds).float()
        self.num_classes = num_classes
        self.per_level = per_level
        self.voting = voting

    def forward(
        self,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor],
        strides: Sequence[tuple[int, int]] | None = None,
    ) -> Candidates:
        """Decode each level's (N, A * C, H, W) logits and (N, A * 4, H, W) deltas.

        Give `strides` for anchors whose spacing depends on the input's size.
        """
        by_level = zip(deltas, self.base_anchors, strides or self.strides)
        boxes = [self._boxes(*level) for level in by_level]
        flat = [level.permute(0, 2, 3, 1).flatten(1) for level in logits]
        if self.voting:
            rows = [level.reshape(level.shape[0], -1, self.num_classes) for level in flat]
            rows, boxes = vote(rows, boxes, [level.shape[2:] for level in logits])
            flat = [level.flatten(1) for level in rows]
        if self.per_level > TOP_K:
            return self._best(torch.cat(flat, dim=1), torch.cat(boxes, dim=1))
        levels = map(self._best, flat, boxes)
        return Candidates(*(torch.cat(parts, dim=1) for parts in zip(*levels)))

    def _boxes(self, deltas: Tensor, base: Tensor, stride: tuple[int, int]) -> Tensor:
        """Every anchor's box, (N, H * W * A, 4)."""
        batch, _, height, width = deltas.shape
        deltas = deltas.permute(0, 2, 3, 1).reshape(batch, height, width, len(base), 4)
        deltas = deltas * self.stds + self.means
        across = (torch.arange(width) * stride[0])[:, None, None] * torch.tensor([1.0, 0.0])
        down = (torch.arange(height) * stride[1])[:, None, None, None] * torch.tensor([0.0, 1.0])
        size = base[:, 2:] - base[:, :2]
        centre = (base[:, :2] + base[:, 2:]) / 2 + across + down + size * deltas[..., :2]
        half = size * deltas[..., 2:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp() / 2
        return torch.cat([centre - half, centre + half], dim=4).reshape(batch, -1, 4)

    def _best(self, logits: Tensor, boxes: Tensor) -> Candidates:
        # A runtime's rough sigmoid can swap two close logits, so the order is that of the scores.
        # Padding lets a small image, which has too few anchors, take the same path.
        scores = F.pad(logits.sigmoid(), (0, TOP_K), value=_NEVER)
        rounds: list[Any] = []
        for count in in_rounds(self.per_level):
            if rounds:
                scores = scores.scatter(1, rounds[-1].indices, _NEVER)
            rounds.append(scores.topk(count, dim=1))
        best, index = (torch.cat(parts, dim=1) for parts in zip(*rounds))
        real = best > _NEVER
        index = torch.where(real, index, 0)
        anchor = _divide(index, self.num_classes)
        return Candidates(
            boxes=boxes.gather(1, anchor[..., None].expand(-1, -1, 4)) * real[..., None].float(),
            scores=best.clamp(min=0),
            labels=torch.where(real, index - anchor * self.num_classes, NO_LABEL),
        )


def in_rounds(count: int) -> list[int]:
    """The sizes of the TopKs that give `count` rows, when each takes from what the last left."""
    return [min(TOP_K, count - start) for start in range(0, count, TOP_K)]


def _divide(index: Tensor, by: int) -> Tensor:
    # For indices this is `//`, without the steps that an exported `//` spends on negative numbers.
    return torch.div(index, by, rounding_mode='trunc')
