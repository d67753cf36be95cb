"""Task-aligned matching (Feng et al., 2021): a box takes the anchors that already serve it best.

An anchor whose centre is in a box suits it by score ** 0.5 * IoU ** 6, for its score in that class
and the IoU of the box that it predicts. So the anchor that scores highest learns to be the one
that fits best. A fresh head predicts its anchors, so no other matching is needed at the start.

MMDetection's `TaskAlignedAssigner` ranks all anchors and then drops those outside the box, which
can leave a small box with none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.adaptive import holds, states
from retina_plugin.ops.matching import Anchors, Matches, Padded
from retina_plugin.ops.overlaps import NONE, columns, iou

_SCORE_POWER, _IOU_POWER = 0.5, 6
_LEAST = 1e-30  # A candidate that does not suit at all still comes before other anchors.


class Predictions(NamedTuple):
    """What the network gives for B images' N anchors, with no gradient."""

    scores: Tensor  # (B, N, classes) from 0 to 1.
    boxes: Tensor  # (B, N, 4) xyxy.

    @classmethod
    def fresh(cls, anchors: Tensor, classes: int) -> 'Predictions':
        """Those of a head that has not trained, for one image's (N, 4) anchors."""
        return cls(anchors.new_ones(1).expand(1, len(anchors), classes), anchors[None])


def match_aligned(
    anchors: Anchors,
    predictions: Predictions,
    boxes: Padded,
    labels: Tensor,
    top_k: int,
    regions: Padded | None = None,
    excluded: Tensor | None = None,
    fall_back: bool = True,
) -> Matches:
    """Give each anchor a state, and each object anchor a box, with no wait for a GPU.

    Args:
        labels: (B, M), of the boxes.
        top_k: The most anchors that a box takes.
        regions: An anchor whose centre is in one is ignored, unless it has a box.
        excluded: (B, N) bool, anchors to ignore whatever they overlap, such as those on padding.
        fall_back: A box that holds no anchor's centre, being tiny or thin, takes the nearest.

    Returns:
        Matches, whose `iou` is of an object anchor's predicted box, and 0 for background. `quality`
        is how well the anchor suits, scaled so that a box's highest equals its highest `iou`.
    """
    predicted, scores = columns(predictions.boxes)[:, :, None], predictions.scores.mT
    fit = predicted.new_full((len(labels), len(anchors)), -1)
    owner = torch.full_like(fit, NONE, dtype=torch.long)
    aligned = torch.zeros_like(fit)
    for images, first, some in boxes.chunks(len(anchors)):
        overlap = iou(some, predicted[:, images])
        own = labels[images, first : first + some.shape[2], None].expand_as(overlap)
        suits = scores[images].gather(1, own).pow_(_SCORE_POWER).mul_(overlap**_IOU_POWER)
        barred = None if excluded is None else excluded[images, None]
        usable = _candidates(anchors, some, barred, fall_back)
        suits = torch.where(usable, suits.nan_to_num_(0).clamp_(min=_LEAST), 0)
        picked = suits.topk(min(top_k, len(anchors))).indices
        chosen = torch.zeros_like(usable).scatter_(2, picked, True) & usable
        # An anchor that several boxes chose goes to the first of those that it predicts best.
        value, box = torch.where(chosen, overlap, -1).max(dim=1)
        better = value > fit[images]
        torch.where(better, box + first, owner[images], out=owner[images])
        own_suits = suits.gather(1, box[:, None])[:, 0]
        torch.where(better, own_suits, aligned[images], out=aligned[images])
        torch.maximum(fit[images], value, out=fit[images])

    def most_for_its_box(values: Tensor) -> Tensor:
        most = values.new_zeros(len(values), 1 + labels.shape[1])
        return most.scatter_reduce_(1, owner + 1, values, 'amax').gather(1, owner + 1)

    quality = aligned / most_for_its_box(aligned).clamp_(min=_LEAST) * most_for_its_box(fit)
    fit = fit.clamp(min=0) if excluded is None else fit.clamp(min=0).masked_fill_(excluded, -1)
    return Matches(states(anchors, owner, regions, excluded), owner, fit, quality)


def _candidates(anchors: Anchors, boxes: Tensor, barred: Tensor | None, fall_back: bool) -> Tensor:
    """For (5, B, M, 1) boxes, the (B, M, N) anchors that each may take."""
    centres = anchors.centres[:, None, None]
    usable = holds(boxes, centres)
    if fall_back:
        distance = (centres - (boxes[:2] + boxes[2:4]) / 2).square_().sum(dim=0)
        has_none = ~usable.any(dim=2, keepdim=True) & (boxes[4] > 0)
        usable |= torch.zeros_like(usable).scatter_(2, distance.argmin(2, keepdim=True), has_none)
    return usable if barred is None else usable & ~barred
