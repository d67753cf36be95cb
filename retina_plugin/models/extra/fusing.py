"""Joining what several views of an image found, by averaging each object's boxes and scores.

NMS alone would keep only the box with the highest score, and gain nothing from the other views.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 1024  # Boxes are compared with the kept boxes this many at a time, to bound the memory.

# See the table in `_object_ids`.
_PRIORITY_ITSELF = 3
_PRIORITY_OVERLAPPING = 2
_PRIORITY_OTHER_CLASS = -1


class ViewBoxes(NamedTuple):
    """The detections in one view of an image: (N, 4) xyxy boxes, (N,) scores and (N,) labels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor


def fuse(views: Sequence[ViewBoxes], iou: float) -> ViewBoxes:
    """The objects that the views found, best first.

    NMS keeps a box for each object. Every box joins the best kept box of its class that it
    overlaps by more than `iou`. The object's box is the mean of the boxes that joined, weighted by
    squared score. Each view gives the object its best score, or 0 if the view missed it. The
    object's score is the mean of those.
    """
    from torchvision.ops import batched_nms  # Here, as importing torchvision takes a second.

    scores_by_view = [view.scores for view in views]
    found = ViewBoxes(
        boxes=torch.cat([view.boxes for view in views]),
        scores=torch.cat(scores_by_view),
        labels=torch.cat([view.labels for view in views]),
    )
    if not len(found.boxes):
        return found
    kept = batched_nms(found.boxes, found.scores, found.labels, iou)
    blocks = torch.arange(len(found.boxes), device=kept.device).split(_BLOCK)
    object_ids = torch.cat([_object_ids(found, block, kept, iou) for block in blocks])

    boxes = _mean_boxes(found, kept, object_ids)
    scores = _mean_scores(scores_by_view, len(kept), object_ids)
    scores, order = scores.sort(descending=True, stable=True)
    return ViewBoxes(boxes[order], scores, found.labels[kept][order])


def _object_ids(found: ViewBoxes, rows: Tensor, kept: Tensor, iou: float) -> Tensor:
    """For each of the boxes at `rows` in `found`, the position in `kept` of the one it joins.

    A box joins the kept box with the highest priority:

        3        itself
        2        same class, with an IoU over the threshold
        0 to 1   same class, with any other IoU: the priority is that IoU
        -1       another class
    """
    from torchvision.ops import box_iou

    overlaps = box_iou(found.boxes[rows], found.boxes[kept])
    same_class = found.labels[rows, None] == found.labels[None, kept]
    priorities = torch.where(same_class, overlaps, _PRIORITY_OTHER_CLASS)
    # All kept boxes over the threshold tie, so argmax takes the first, which has the best score.
    # If rounding leaves no kept box over the threshold, the highest IoU wins.
    priorities = torch.where(priorities > iou, _PRIORITY_OVERLAPPING, priorities)
    priorities = torch.where(rows[:, None] == kept[None, :], _PRIORITY_ITSELF, priorities)
    return priorities.argmax(dim=1)


def _mean_boxes(found: ViewBoxes, kept: Tensor, object_ids: Tensor) -> Tensor:
    """Each object's mean box. Offsets from its kept box are averaged, so equal boxes stay exact."""
    kept_boxes = found.boxes[kept]
    offsets = found.boxes - kept_boxes[object_ids]
    weights = found.scores.square()[:, None]
    offset_sums = offsets.new_zeros(len(kept), 4)
    offset_sums.index_add_(0, object_ids, offsets * weights)
    weight_sums = weights.new_zeros(len(kept), 1)
    weight_sums.index_add_(0, object_ids, weights)
    return kept_boxes + offset_sums / weight_sums


def _mean_scores(scores_by_view: Sequence[Tensor], num_objects: int, object_ids: Tensor) -> Tensor:
    ids_by_view = object_ids.split([len(scores) for scores in scores_by_view])
    best_by_view = []
    for scores, ids in zip(scores_by_view, ids_by_view):
        best = scores.new_zeros(num_objects)
        best.scatter_reduce_(0, ids, scores, 'amax')
        best_by_view.append(best)
    return torch.stack(best_by_view, dim=1).mean(dim=1)
