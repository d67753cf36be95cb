"""The outcome of matching: each anchor's state, and each object anchor's box."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.canvas import Canvas
from retina_plugin.ops.layout import Levels
from retina_plugin.ops.matching import AnchorState


class BoxTable(NamedTuple):
    """The boxes of a whole batch, one in each row."""

    boxes: Tensor  # (rows, 4) xyxy
    labels: Tensor  # (rows,)
    scores: Tensor | None  # (rows,), where the data gives scores.


class Matching(NamedTuple):
    """What an assigner and a sampler make of B images' N anchors."""

    state: Tensor  # (B, N) AnchorState
    row: Tensor  # (B, N): an object anchor's row of `table`, counted from 1. Others have 0.
    table: BoxTable
    quality: Tensor | None  # (B, N), from task-aligned matching.


@dataclass(frozen=True)
class Targets:
    """What each of B images' N anchors should predict."""

    anchors: Tensor  # (N, 4)
    levels: Levels
    # The real anchors. Less than N if the levels are packed into one map with filler cells.
    anchors_per_image: int
    state: Tensor  # (B, N) AnchorState
    row: Tensor  # (B, N): each anchor's row of `table`.
    table: BoxTable  # Row 0 stands for "no box", and has the label of background.
    # This rank's number of object anchors (or of sampled anchors, or their summed quality).
    local_normaliser: Tensor
    iou: Tensor | None  # (B, N): the best IoU with any box. Only for `ignore_background_above`.
    labelled: Tensor | None  # (B, classes) bool. None if every image labels every class.
    # (B, N), from task-aligned matching. It is the soft target, and the box loss's weight.
    quality: Tensor | None

    @cached_property
    def is_object(self) -> Tensor:
        """(B, N) bool."""
        return self.state == AnchorState.OBJECT

    @property
    def labels(self) -> Tensor:
        """(B, N) classes, with the number of classes for an anchor that holds no object."""
        return self.table.labels[self.row]

    @property
    def box_scores(self) -> Tensor | None:
        """(B, N): the score of each anchor's box, where the data gives scores."""
        return None if self.table.scores is None else self.table.scores[self.row]

    def state_counts(self) -> dict[str, Tensor]:
        """An image's mean number of anchors in each state, under the names that are logged."""
        batch_size = len(self.state)
        is_background = self.state == AnchorState.BACKGROUND
        masks = torch.stack([self.is_object, is_background])  # (2, B, N)
        trained_counts = masks.sum(dim=(1, 2))
        all_anchors = batch_size * self.anchors_per_image
        ignored_count = all_anchors - trained_counts.sum(dim=0, keepdim=True)
        means = torch.cat([trained_counts, ignored_count]) / batch_size
        names = ('anchors_object', 'anchors_background', 'anchors_ignored')
        return dict(zip(names, means))

    def on_canvas(self, canvas: Canvas) -> 'Targets':
        """These targets for levels that are packed into one map. Its filler cells are ignored."""
        order = canvas.source_anchor
        quality = None
        if self.quality is not None:
            quality = self.quality[:, order] * ~canvas.in_gap
        return replace(
            self,
            anchors=self.anchors[order],
            levels=Levels(self.levels.of_anchor[order], self.levels.num_levels),
            state=self.state[:, order].masked_fill_(canvas.in_gap, AnchorState.IGNORE),
            row=self.row[:, order].masked_fill_(canvas.in_gap, 0),
            iou=None if self.iou is None else self.iou[:, order],
            quality=quality,
        )
