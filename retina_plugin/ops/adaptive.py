"""Adaptive matching (Zhang et al., 2020): each box sets its own IoU threshold.

A box's candidates are the anchors nearest to its centre on each pyramid level. Those whose IoU is
a standard deviation above the candidates' mean, and whose centre is in the box, become its own.
No fixed threshold has to suit the data, so one square anchor a cell serves any size and shape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from retina_plugin.ops.matching import Anchors, AnchorState, Matches, Padded
from retina_plugin.ops.overlaps import NONE, iou

_INSIDE = 0.01  # Pixels by which a centre must be within a box, as in MMDetection.


def match_adaptively(
    anchors: Anchors,
    counts: Sequence[int],
    boxes: Padded,
    top_k: int,
    regions: Padded | None = None,
    excluded: Tensor | None = None,
    fall_back: bool = True,
) -> Matches:
    """Give each anchor a state, and each object anchor a box, with no wait for a GPU.

    Args:
        counts: The number of anchors on each level.
        top_k: Candidates a level.
        regions: An anchor whose centre is in one is ignored, unless it has a box.
        excluded: (B, N) bool, anchors to ignore whatever they overlap, such as those on padding.
        fall_back: A box that would have no anchor, being tiny or thin, takes its best candidate.

    Returns:
        Matches, whose `iou` counts only the boxes for which an anchor was a candidate.
    """
    best, seen = anchors.columns.new_zeros(2, len(boxes.boxes), len(anchors))
    owner = torch.full_like(best, NONE, dtype=torch.long)
    for images, first, some in boxes.chunks(len(anchors)):
        distance = (anchors.centres[:, None, None] - (some[:2] + some[2:4]) / 2).square_().sum(0)
        if excluded is not None:
            distance.masked_fill_(excluded[images, None], torch.inf)
        picked, overlap, chosen = _candidates(anchors, distance, counts, some, top_k, fall_back)
        seen[images].scatter_reduce_(1, picked.flatten(1), overlap.flatten(1), 'amax')
        # An anchor that several boxes chose goes to the first of those that it overlaps most.
        value, box = distance.zero_().scatter_(2, picked, overlap * chosen).max(dim=1)
        torch.where(value > best[images], box + first, owner[images], out=owner[images])
        torch.maximum(best[images], value, out=best[images])
    if excluded is not None:
        seen.masked_fill_(excluded, -1)
    return Matches(states(anchors, owner, regions, excluded), owner, seen)


def states(
    anchors: Anchors, owner: Tensor, regions: Padded | None, excluded: Tensor | None
) -> Tensor:
    """The (B, N) states of anchors that have these boxes, or NONE. Regions go by centres."""
    state = torch.full_like(owner, AnchorState.BACKGROUND, dtype=torch.int8)
    for images, _, some in () if regions is None else regions.chunks(len(anchors)):
        held = holds(some, anchors.centres[:, None, None]).any(dim=1)
        state[images].masked_fill_(held, AnchorState.IGNORE)
    state.masked_fill_(owner != NONE, AnchorState.OBJECT)
    return state if excluded is None else state.masked_fill_(excluded, AnchorState.IGNORE)


def _candidates(
    anchors: Anchors,
    distance: Tensor,
    counts: Sequence[int],
    boxes: Tensor,
    top_k: int,
    fall_back: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For (5, B, M, 1) boxes: the (B, M, K) candidates, their IoUs, and which are chosen."""
    nearest, start = [], 0
    for level in distance.split(list(counts), dim=2):
        nearest.append(level.topk(min(top_k, level.shape[2]), largest=False).indices + start)
        start += level.shape[2]
    picked = torch.cat(nearest, dim=2)
    distance = distance.gather(2, picked)
    usable = distance < torch.inf  # A small level may have fewer than top_k that aren't excluded.

    overlap = iou(boxes, anchors.columns[:, picked]) * usable
    count = usable.sum(dim=2, keepdim=True)
    mean = overlap.sum(dim=2, keepdim=True) / count
    variance = ((overlap - mean) * usable).square_().sum(dim=2, keepdim=True) / (count - 1)
    chosen = (overlap >= mean + variance.sqrt()) & holds(boxes, anchors.centres[:, picked])
    if fall_back:
        # Anchors that contain a tiny box all have the same IoU, to rounding. The nearest wins.
        as_good = overlap >= 0.999 * overlap.amax(dim=2, keepdim=True)
        favourite = torch.where(as_good, distance, torch.inf).argmin(dim=2, keepdim=True)
        chosen |= torch.zeros_like(chosen).scatter_(2, favourite, ~chosen.any(2, keepdim=True))
    return picked, overlap, chosen


def holds(boxes: Tensor, points: Tensor) -> Tensor:
    """Whether (5, ...) columns hold the (2, ...) points that they broadcast against."""
    return torch.minimum(points - boxes[:2], boxes[2:4] - points).amin(dim=0) > _INSIDE
