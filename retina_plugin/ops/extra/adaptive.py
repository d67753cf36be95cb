"""Adaptive matching (Zhang et al., 2020): each box sets its own IoU threshold.

A box's candidates are the anchors nearest to its centre on each pyramid level. Those whose IoU is
a standard deviation above the candidates' mean, and whose centre is in the box, are matched to it.
No fixed threshold has to suit the data, so one square anchor a cell serves any size and shape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.centres import (
    contains,
    overwrite_where,
    squared_distances,
    states_by_centre,
)
from retina_plugin.ops.matching import Matches
from retina_plugin.ops.overlaps import NO_BOX, iou


def match_adaptively(
    anchors: Anchors,
    counts: Sequence[int],
    boxes: PaddedBoxes,
    top_k: int,
    regions: PaddedBoxes | None = None,
    excluded: Tensor | None = None,
    match_every_box: bool = True,
) -> Matches:
    """Give each anchor a state, and each object anchor a box, with no wait for a GPU.

    Args:
        counts: The number of anchors on each level.
        top_k: The number of candidates that a box has on each level.
        regions: Ignore regions. An anchor whose centre is in one is ignored, unless it has a box.
        excluded: (B, N) bool, anchors to ignore whatever they overlap, such as those on padding.
        match_every_box: A box that would have no anchor, being tiny or thin, takes its best
            candidate.

    Returns:
        Matches, whose `iou` counts only the boxes for which an anchor was a candidate.
    """
    ious = anchors.columns.new_zeros(2, len(boxes.boxes), len(anchors))
    matched_iou = ious[0]  # (B, N): the best IoU with a box that chose the anchor.
    candidate_iou = ious[1]  # (B, N): the best IoU with a box for which it was a candidate.
    matched_box = torch.full_like(matched_iou, NO_BOX, dtype=torch.long)
    for images, first_box, columns in boxes.chunks(len(anchors)):
        distances = squared_distances(columns, anchors)
        if excluded is not None:
            distances.masked_fill_(excluded[images, None, :], torch.inf)
        candidates = _nearest_on_each_level(distances, counts, top_k)
        candidate_distances = distances.gather(2, candidates)
        overlaps, is_chosen = _choose(
            columns, anchors, candidates, candidate_distances, match_every_box
        )
        # Each candidate anchor keeps its highest IoU so far.
        candidate_iou[images].scatter_reduce_(1, candidates.flatten(1), overlaps.flatten(1), 'amax')

        # An anchor that several boxes chose goes to the box that it overlaps most, or on a tie to
        # the first.
        chosen_ious = distances.zero_()  # (B, M, N). It reuses the memory of `distances`.
        chosen_ious.scatter_(2, candidates, overlaps * is_chosen)
        best_iou, best_box = chosen_ious.max(dim=1)
        is_better = best_iou > matched_iou[images]
        overwrite_where(matched_box[images], best_box + first_box, is_better)
        torch.maximum(matched_iou[images], best_iou, out=matched_iou[images])

    if excluded is not None:
        candidate_iou.masked_fill_(excluded, -1)
    state = states_by_centre(anchors, matched_box, regions, excluded)
    return Matches(state, matched_box, candidate_iou)


def _nearest_on_each_level(distances: Tensor, counts: Sequence[int], top_k: int) -> Tensor:
    """From (B, M, N) distances, the (B, M, K) indices of each box's candidates."""
    nearest = []
    first_anchor = 0
    for count, level in zip(counts, distances.split(list(counts), dim=2)):
        within_level = level.topk(min(top_k, count), largest=False).indices
        nearest.append(within_level + first_anchor)
        first_anchor += count
    return torch.cat(nearest, dim=2)


def _choose(
    boxes: Tensor, anchors: Anchors, candidates: Tensor, distances: Tensor, match_every_box: bool
) -> tuple[Tensor, Tensor]:
    """The (B, M, K) IoUs of (5, B, M, 1) boxes with their candidates, and a mask of the chosen."""
    # On a small level, even an excluded anchor, at an infinite distance, can be among the nearest.
    is_usable = distances < torch.inf
    overlaps = iou(boxes, anchors.columns[:, candidates]) * is_usable
    count = is_usable.sum(dim=2, keepdim=True)
    mean = overlaps.sum(dim=2, keepdim=True) / count
    deviations = (overlaps - mean) * is_usable
    variance = deviations.square_().sum(dim=2, keepdim=True) / (count - 1)
    threshold = mean + variance.sqrt()
    is_inside = contains(boxes, anchors.centres[:, candidates])
    is_chosen = (overlaps >= threshold) & is_inside

    if match_every_box:
        # Anchors that contain a tiny box all have the same IoU, to rounding. The nearest wins.
        is_best = overlaps >= 0.999 * overlaps.amax(dim=2, keepdim=True)
        distances_of_best = torch.where(is_best, distances, torch.inf)
        nearest_best = distances_of_best.argmin(dim=2, keepdim=True)
        chose_none = ~is_chosen.any(dim=2, keepdim=True)
        is_last_resort = torch.zeros_like(is_chosen)  # True at `nearest_best`, if `chose_none`.
        is_last_resort.scatter_(2, nearest_best, chose_none)
        is_chosen |= is_last_resort
    return overlaps, is_chosen
