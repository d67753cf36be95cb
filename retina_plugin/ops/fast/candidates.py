"""Finding the scores that can become detections, before anything is sorted or decoded.

The result is that of MMDetection's `filter_scores_and_topk` on each image and level. But a whole
batch is done at once, and an anchor's classes are searched only if its best logit is high enough.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import widen

# Thresholds on logits are lowered by this. The exact test is made afterwards, on the scores.
_LOGIT_SLACK = 1e-3
# The logit of a score of 0.999. Above it, logits that differ by the slack may round to one score.
_SATURATED_LOGIT = math.log(999)


class Candidates(NamedTuple):
    """P pairs of an anchor and a class. Each field is (P,)."""

    images: Tensor
    anchors: Tensor  # Counted through all levels.
    labels: Tensor
    scores: Tensor

    def take(self, index: Tensor) -> 'Candidates':
        """The candidates that an index or a mask picks."""
        return Candidates(
            self.images[index], self.anchors[index], self.labels[index], self.scores[index]
        )

    def by_image(self, batch_size: int) -> list['Candidates']:
        """Split the candidates by image. They must be sorted by image already."""
        counts = self.images.bincount(minlength=batch_size).tolist()
        images = self.images.split(counts)
        anchors = self.anchors.split(counts)
        labels = self.labels.split(counts)
        scores = self.scores.split(counts)
        return list(map(Candidates, images, anchors, labels, scores))


def best_candidates(
    logits: Sequence[Tensor], classes: int, score_thr: float, top_k: int
) -> Candidates:
    """The `top_k` scores over `score_thr` on each level of each image.

    Args:
        logits: (B, anchors * classes, H, W) for each level.

    Returns:
        Candidates sorted by image, then by level, then best first. Ties keep the anchors' order.
    """
    by_level = []
    group_ids_by_level = []  # A group is the candidates of one image on one level.
    first_anchor = 0
    for level, level_logits in enumerate(logits):
        found = _likely_candidates(level_logits, classes, score_thr, top_k)
        by_level.append(found._replace(anchors=found.anchors + first_anchor))
        group_ids_by_level.append(found.images * len(logits) + level)
        first_anchor += level_logits[0].numel() // classes
    candidates = Candidates(
        images=torch.cat([found.images for found in by_level]),
        anchors=torch.cat([found.anchors for found in by_level]),
        labels=torch.cat([found.labels for found in by_level]),
        scores=torch.cat([found.scores for found in by_level]),
    )
    group_ids = torch.cat(group_ids_by_level)

    # Sort by score and then by group. The second sort is stable, so each group stays best first.
    score_order = candidates.scores.argsort(descending=True, stable=True)
    sorted_ids, group_order = group_ids[score_order].sort(stable=True)
    order = score_order[group_order]

    # For each candidate, the position of the first candidate of its group.
    group_start = torch.searchsorted(sorted_ids, sorted_ids)
    rank_in_group = torch.arange(len(order), device=order.device) - group_start
    passes = (rank_in_group < top_k) & (candidates.scores[order] > score_thr)
    return candidates.take(order[passes])


def _likely_candidates(logits: Tensor, classes: int, score_thr: float, top_k: int) -> Candidates:
    """All of one level's candidates that will pass, and a few more, in the anchors' order."""
    by_class = logits.unflatten(1, (-1, classes))  # (B, anchors, classes, H, W)
    best_logits = widen(_best_logits(by_class))
    floors = _logit_floors(best_logits.flatten(1), score_thr, top_k)

    may_pass = best_logits > floors[:, None, None, None]
    image, row, column, anchor_in_cell = may_pass.nonzero(as_tuple=True)
    anchor_logits = widen(by_class[image, anchor_in_cell, :, row, column])  # (P, classes)
    _, _, width, anchors_per_cell = best_logits.shape
    anchor = (row * width + column) * anchors_per_cell + anchor_in_cell

    is_over_floor = anchor_logits > floors[image, None]
    picked, labels = is_over_floor.nonzero(as_tuple=True)
    scores = anchor_logits[picked, labels].sigmoid()
    return Candidates(image[picked], anchor[picked], labels, scores)


def _best_logits(by_class: Tensor) -> Tensor:
    """Each anchor's best logit, as (B, H, W, anchors), from (B, anchors, classes, H, W) logits.

    A CPU is several times faster if it reads the logits in the order in which they are stored.
    """
    is_channels_last = by_class.stride(2) == 1
    if is_channels_last:
        classes_last = by_class.permute(0, 3, 4, 1, 2)  # (B, H, W, anchors, classes)
        return classes_last.amax(dim=4)
    best_logits = by_class.amax(dim=2)  # (B, anchors, H, W)
    return best_logits.permute(0, 2, 3, 1)


def _logit_floors(best_logits: Tensor, score_thr: float, top_k: int) -> Tensor:
    """The (B,) logits under which nothing passes, from each anchor's (B, N) best logit."""
    thresholds = best_logits.new_full((len(best_logits),), score_thr)
    floors = thresholds.clamp(0, 1).logit()
    if top_k < best_logits.shape[1]:
        # No logit below the k-th highest of the anchors' best logits can be among the top k.
        top_logits = best_logits.topk(top_k, sorted=False).values
        kth_highest = top_logits.amin(dim=1)
        floors = torch.fmax(floors, kth_highest)
    return floors.clamp(max=_SATURATED_LOGIT) - _LOGIT_SLACK
