"""Keeping the boxes' scores while MMDetection's own methods build targets, which hold no scores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models.task_modules import SamplingResult
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError


class _Level(NamedTuple):
    first_anchor: Tensor  # (4,) xyxy. It tells apart two levels with the same number of anchors.
    scores: Tensor  # (B, anchors)


class AnchorScores:
    """The score of each object anchor's box in one batch, recorded image by image.

    Attributes:
        by_level: Empty until `split_by_level`, and for a batch that has no scores.
    """

    def __init__(self) -> None:
        self.by_level: list[_Level] = []
        self._by_image: list[Tensor] = []
        self._has_scores = False

    def add_image(self, inside: Tensor, instances: InstanceData, sampled: SamplingResult) -> None:
        """Record an image's scores. The sampler saw only the anchors of the (N,) mask `inside`."""
        scores = torch.ones_like(inside, dtype=torch.float32)
        if 'scores' in instances:
            self._has_scores = True
            inside_anchors = inside.nonzero()[:, 0]
            object_anchors = inside_anchors[sampled.pos_inds]
            scores[object_anchors] = instances.scores[sampled.pos_assigned_gt_inds].float()
        self._by_image.append(scores)

    def split_by_level(self, anchor_list: Sequence[Sequence[Tensor]]) -> None:
        """Sort the scores into levels, once every image has been added."""
        if not self._has_scores or len(self._by_image) != len(anchor_list):
            return
        level_anchors = [get_box_tensor(level) for level in anchor_list[0]]
        counts = [len(anchors) for anchors in level_anchors]
        level_scores = torch.stack(self._by_image).split(counts, dim=1)
        for anchors, scores in zip(level_anchors, level_scores):
            self.by_level.append(_Level(anchors[0], scores))

    def of_level(self, anchors: Tensor) -> Tensor | None:
        """The (B, n) scores of the level with these (B, n, 4) anchors, or None for no scores."""
        if not self.by_level:
            return None
        anchors = get_box_tensor(anchors)
        levels = [level for level in self.by_level if level.scores.shape == anchors.shape[:2]]
        if len(levels) > 1:
            levels = [level for level in levels if torch.equal(level.first_anchor, anchors[0, 0])]
        if len(levels) != 1:
            raise UserError(
                'Data whose boxes have scores cannot be honoured, because loss_by_feat_single is '
                'given other anchors than get_targets was.'
            )
        return levels[0].scores
