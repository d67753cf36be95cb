"""Task-aligned matching (Feng et al., 2021): a box takes the anchors that already serve it best.

The alignment of an anchor whose centre is in a box is score ** 0.5 * IoU ** 6, for its score in
that class and the IoU of the box that it predicts. So the anchor that scores highest learns to be
the one that fits best. A fresh head predicts its anchors, so no other matching is needed at first.

MMDetection's `TaskAlignedAssigner` ranks all anchors and then drops those outside the box, which
can leave a small box with none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.extra.centres import (
    contains_centres,
    overwrite_where,
    squared_distances,
    states_by_centre,
)
from retina_plugin.ops.matching import Matches
from retina_plugin.ops.overlaps import AREA, NO_BOX, as_columns, iou

_SCORE_POWER = 0.5
_IOU_POWER = 6
_LEAST_ALIGNMENT = 1e-30  # A candidate that is not aligned at all still ranks above other anchors.


class Predictions(NamedTuple):
    """What the network gives for B images' N anchors, with no gradient."""

    scores: Tensor  # (B, N, classes) from 0 to 1.
    boxes: Tensor  # (B, N, 4) xyxy.

    @classmethod
    def fresh(cls, anchors: Tensor, classes: int) -> 'Predictions':
        """The predictions of an untrained head, for one image's (N, 4) anchors."""
        equal_scores = anchors.new_ones(1).expand(1, len(anchors), classes)
        return cls(equal_scores, anchors[None])


def match_aligned(
    anchors: Anchors,
    predictions: Predictions,
    boxes: PaddedBoxes,
    labels: Tensor,
    top_k: int,
    regions: PaddedBoxes | None = None,
    excluded: Tensor | None = None,
    match_every_box: bool = True,
) -> Matches:
    """Give each anchor a state, and each object anchor a box, with no wait for a GPU.

    Args:
        labels: (B, M), the boxes' classes.
        top_k: The most anchors that a box takes.
        regions: Ignore regions. An anchor whose centre is in one is ignored, unless it has a box.
        excluded: (B, N) bool, anchors to ignore whatever they overlap, such as those on padding.
        match_every_box: A box that contains no anchor's centre, being tiny or thin, takes the
            nearest anchor that is not excluded.

    Returns:
        Matches. For an object anchor, `iou` is the IoU of its predicted box with its true box, and
        for background it is 0. `quality` is the alignment, scaled so that the highest among a box's
        anchors equals their highest `iou`.
    """
    batch_size, box_count = labels.shape
    predicted_boxes = as_columns(predictions.boxes)[:, :, None, :]  # (5, B, 1, N)
    scores_by_class = predictions.scores.mT  # (B, classes, N)
    matched_iou = predicted_boxes.new_full((batch_size, len(anchors)), -1)
    matched_box = torch.full_like(matched_iou, NO_BOX, dtype=torch.long)
    matched_alignment = torch.zeros_like(matched_iou)

    for images, first_box, columns in boxes.chunks(len(anchors)):
        overlaps = iou(columns, predicted_boxes[:, images])  # (images, boxes, N)
        chunk_boxes = slice(first_box, first_box + overlaps.shape[1])
        box_labels = labels[images, chunk_boxes, None].expand_as(overlaps)
        # Each anchor's score in each box's class.
        scores = scores_by_class[images].gather(1, box_labels)
        chunk_excluded = None if excluded is None else excluded[images, None, :]
        is_candidate = _candidates(columns, anchors, chunk_excluded, match_every_box)
        alignment = _alignment(scores, overlaps, is_candidate)
        top_anchors = alignment.topk(min(top_k, len(anchors))).indices
        is_chosen = torch.zeros_like(is_candidate)
        is_chosen.scatter_(2, top_anchors, True)
        is_chosen &= is_candidate  # A box may have fewer than `top_k` candidates.

        # An anchor that several boxes chose goes to the box that it predicts best, or on a tie to
        # the first.
        best_iou, best_box = torch.where(is_chosen, overlaps, -1).max(dim=1)
        best_alignment = alignment.gather(1, best_box[:, None, :]).squeeze(1)  # (images, N)
        is_better = best_iou > matched_iou[images]
        overwrite_where(matched_box[images], best_box + first_box, is_better)
        overwrite_where(matched_alignment[images], best_alignment, is_better)
        overwrite_where(matched_iou[images], best_iou, is_better)

    top_alignment = _highest_for_its_box(matched_alignment, matched_box, box_count)
    top_iou = _highest_for_its_box(matched_iou, matched_box, box_count)
    quality = matched_alignment / top_alignment.clamp_(min=_LEAST_ALIGNMENT) * top_iou

    matched_iou.clamp_(min=0)
    if excluded is not None:
        matched_iou.masked_fill_(excluded, -1)
    state = states_by_centre(anchors, matched_box, regions, excluded)
    return Matches(state, matched_box, matched_iou, quality)


def _candidates(
    boxes: Tensor, anchors: Anchors, excluded: Tensor | None, match_every_box: bool
) -> Tensor:
    """The (B, M, N) mask of the anchors that each box may take.

    Args:
        boxes: (5, B, M, 1) columns.
        excluded: (B, 1, N) bool, the anchors that no box may take.
    """
    is_candidate = contains_centres(boxes, anchors)
    if excluded is not None:
        is_candidate &= ~excluded
    if not match_every_box:
        return is_candidate

    distances = squared_distances(boxes, anchors)
    if excluded is not None:
        distances.masked_fill_(excluded, torch.inf)
    nearest_distance, nearest = distances.min(dim=2, keepdim=True)
    has_none = ~is_candidate.any(dim=2, keepdim=True)
    is_real_box = boxes[AREA] > 0  # Padding has no area.
    nearest_is_usable = nearest_distance < torch.inf
    takes_nearest = has_none & is_real_box & nearest_is_usable
    is_last_resort = torch.zeros_like(is_candidate)
    is_last_resort.scatter_(2, nearest, takes_nearest)
    return is_candidate.logical_or_(is_last_resort)


def _alignment(scores: Tensor, overlaps: Tensor, is_candidate: Tensor) -> Tensor:
    """Each candidate's alignment, which is above 0, and 0 elsewhere. `scores` is overwritten."""
    alignment = scores.pow_(_SCORE_POWER).mul_(overlaps**_IOU_POWER)
    alignment.nan_to_num_(0).clamp_(min=_LEAST_ALIGNMENT)
    return torch.where(is_candidate, alignment, 0)


def _highest_for_its_box(values: Tensor, box: Tensor, box_count: int) -> Tensor:
    """For each of (B, N) anchors, the highest value among the anchors with the same box."""
    slot = box + 1  # Slot 0 is for NO_BOX.
    highest = values.new_zeros(len(values), 1 + box_count)
    highest.scatter_reduce_(1, slot, values, 'amax')
    return highest.gather(1, slot)
