"""Finding the scores that can become detections, before anything is sorted or decoded.

The result is that of MMDetection's `filter_scores_and_topk` on each image and level. But a whole
batch is done at once, and an anchor's classes are read again only if its best one may pass.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.constants import widen

# Logits are compared with a little to spare. The exact test is made afterwards, on the scores.
_LOGIT_SLACK = 1e-3
# That of a score of 0.999. Above it, logits that differ by the slack may round to one score.
_SATURATED_LOGIT = math.log(999)


class Candidates(NamedTuple):
    """P pairs of an anchor and a class. Each field is (P,)."""

    images: Tensor
    anchors: Tensor  # Counted through all levels.
    labels: Tensor
    scores: Tensor

    def take(self, index: Tensor) -> 'Candidates':
        """Those that an index or a mask picks."""
        return Candidates(*(values[index] for values in self))

    def by_image(self, batch_size: int) -> list['Candidates']:
        """Each image's own, from candidates that are sorted by image."""
        counts = self.images.bincount(minlength=batch_size).tolist()
        pieces = [values.split(counts) for values in self]
        return [Candidates(*fields) for fields in zip(*pieces)]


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
    groups = []  # A number for each pair of an image and a level.
    first_anchor = 0
    for level, level_logits in enumerate(logits):
        found = _likely_candidates(level_logits, classes, score_thr, top_k)
        by_level.append(found._replace(anchors=found.anchors + first_anchor))
        groups.append(found.images * len(logits) + level)
        first_anchor += level_logits[0].numel() // classes
    candidates = Candidates(*(torch.cat(field) for field in zip(*by_level)))

    by_score = candidates.scores.argsort(descending=True, stable=True)
    group, by_group = torch.cat(groups)[by_score].sort(stable=True)
    order = by_score[by_group]
    group_start = torch.searchsorted(group, group)
    rank = torch.arange(len(group), device=group.device) - group_start
    passes = (rank < top_k) & (candidates.scores[order] > score_thr)
    return candidates.take(order[passes])


def _likely_candidates(logits: Tensor, classes: int, score_thr: float, top_k: int) -> Candidates:
    """One level's candidates that may pass, with a few that won't, in the anchors' order."""
    by_class = logits.unflatten(1, (-1, classes))  # (B, anchors, classes, H, W)
    best_logits = widen(_best_logits(by_class))
    floors = _logit_floors(best_logits.flatten(1), score_thr, top_k)

    may_pass = best_logits > floors[:, None, None, None]
    image, row, column, shape = may_pass.nonzero(as_tuple=True)
    rows = widen(by_class[image, shape, :, row, column])
    _, _, width, shapes = best_logits.shape
    anchor = (row * width + column) * shapes + shape

    picked, labels = (rows > floors[image, None]).nonzero(as_tuple=True)
    return Candidates(image[picked], anchor[picked], labels, rows[picked, labels].sigmoid())


def _best_logits(by_class: Tensor) -> Tensor:
    """The (B, H, W, anchors) maxima. A CPU is several times faster in the order of its memory."""
    is_channels_last = by_class.stride(2) == 1
    if is_channels_last:
        return by_class.permute(0, 3, 4, 1, 2).amax(dim=4)
    return by_class.amax(dim=2).permute(0, 2, 3, 1)


def _logit_floors(best_logits: Tensor, score_thr: float, top_k: int) -> Tensor:
    """The (B,) logits under which nothing passes, from each anchor's (B, N) best logit."""
    floors = best_logits.new_full((len(best_logits),), score_thr).clamp(0, 1).logit()
    if top_k < best_logits.shape[1]:
        # At least `top_k` scores are as high as that of the anchor in that place.
        last_place = best_logits.topk(top_k, sorted=False).values.amin(dim=1)
        floors = torch.fmax(floors, last_place)
    return floors.clamp(max=_SATURATED_LOGIT) - _LOGIT_SLACK
