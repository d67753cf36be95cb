"""Adaptive matching (Zhang et al., 2020): each box sets its own IoU threshold.

A box's candidates are the anchors nearest to its centre on each pyramid level. Those whose IoU is
a standard deviation above the candidates' mean, and whose centre is in the box, become its own.
No fixed threshold has to suit the data, so one square anchor a cell serves any size and shape.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from retina_plugin.ops.matching import Anchors, AnchorState, Matches, chunk_size
from retina_plugin.ops.overlaps import NONE, columns, iou

_INSIDE = 0.01  # Pixels by which a centre must be within a box, as in MMDetection.


def match_adaptively(
    anchors: Anchors,
    counts: Sequence[int],
    boxes: Tensor,
    top_k: int,
    regions: Tensor | None = None,
    excluded: Tensor | None = None,
    fall_back: bool = True,
) -> Matches:
    """Give each anchor a state, and each object anchor a box, with no wait for a GPU.

    Args:
        counts: The number of anchors on each level.
        boxes: (M, 4) xyxy. One that is empty, inverted or not finite matches nothing.
        top_k: Candidates a level.
        regions: (R, 4) xyxy. An anchor whose centre is in one is ignored, unless it has a box.
        excluded: (N,) bool, anchors to ignore whatever they overlap, such as those on padding.
        fall_back: A box that would have no anchor, being tiny or thin, takes its best candidate.

    Returns:
        Matches, whose `iou` counts only the boxes for which an anchor was a candidate.
    """
    centres = anchors.centres
    if excluded is not None:
        centres = centres.masked_fill(excluded, torch.inf)
    best = anchors.columns.new_zeros(len(anchors))
    owner = torch.full_like(best, NONE, dtype=torch.long)
    seen = best.clone()
    step = chunk_size(len(anchors))
    for first in range(0, len(boxes) if len(anchors) else 0, step):
        some = columns(boxes[first : first + step])[:, :, None]
        picked, overlap, chosen = _candidates(anchors, centres, counts, some, top_k, fall_back)
        seen.scatter_reduce_(0, picked.flatten(), overlap.flatten(), 'amax')
        # An anchor that several boxes chose goes to the first of those that it overlaps most.
        matrix = overlap.new_zeros(len(overlap), len(anchors)).scatter_(1, picked, overlap * chosen)
        value, box = matrix.max(dim=0)
        owner = torch.where(value > best, box + first, owner)
        best = torch.maximum(best, value)

    state = torch.full_like(owner, AnchorState.BACKGROUND, dtype=torch.int8)
    if regions is not None and len(regions):
        for some in columns(regions)[:, :, None].split(step, dim=1):
            state.masked_fill_(_holds(some, centres[:, None]).any(dim=0), AnchorState.IGNORE)
    state.masked_fill_(owner != NONE, AnchorState.OBJECT)
    if excluded is not None:
        state.masked_fill_(excluded, AnchorState.IGNORE)
        seen.masked_fill_(excluded, -1)
    return Matches(state, owner, seen)


def _candidates(
    anchors: Anchors,
    centres: Tensor,
    counts: Sequence[int],
    boxes: Tensor,
    top_k: int,
    fall_back: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For (5, M, 1) boxes: the (M, K) candidates, their IoUs, and which of them are chosen."""
    distance = (centres[:, None] - (boxes[:2] + boxes[2:4]) / 2).square_().sum(dim=0)
    nearest, start = [], 0
    for level in distance.split(list(counts), dim=1):
        nearest.append(level.topk(min(top_k, level.shape[1]), largest=False).indices + start)
        start += level.shape[1]
    picked = torch.cat(nearest, dim=1)
    distance = distance.gather(1, picked)
    usable = distance.isfinite()  # A small level may have fewer than top_k that aren't excluded.

    overlap = iou(boxes, anchors.columns[:, picked]) * usable
    count = usable.sum(dim=1, keepdim=True)
    mean = overlap.sum(dim=1, keepdim=True) / count
    variance = ((overlap - mean) * usable).square_().sum(dim=1, keepdim=True) / (count - 1)
    chosen = (overlap >= mean + variance.sqrt()) & _holds(boxes, centres[:, picked])
    if fall_back:
        # Anchors that contain a tiny box all have the same IoU, to rounding. The nearest wins.
        as_good = overlap >= 0.999 * overlap.amax(dim=1, keepdim=True)
        favourite = torch.where(as_good, distance, torch.inf).argmin(dim=1, keepdim=True)
        chosen |= torch.zeros_like(chosen).scatter_(1, favourite, ~chosen.any(1, keepdim=True))
    return picked, overlap, chosen


def _holds(boxes: Tensor, points: Tensor) -> Tensor:
    """Whether (5, ...) columns hold the (2, ...) points that they broadcast against."""
    return torch.minimum(points - boxes[:2], boxes[2:4] - points).amin(dim=0) > _INSIDE
