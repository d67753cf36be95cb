"""Joining what several views of an image found, by averaging each object's boxes and scores.

NMS alone would keep the box of the surest view, and so gain nothing from the others' boxes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

_BLOCK = 1024  # Boxes that look for their object at a time, so that a crowd takes little memory.

Found = tuple[Tensor, Tensor, Tensor]  # xyxy boxes, their scores, and their labels.


def fuse(views: Sequence[Found], iou: float) -> Found:
    """The objects that the views found, best first.

    NMS picks a box for each object. Every box joins the best pick of its class that it overlaps by
    more than `iou`. The object's box is their mean, weighted by squared score. Its score is the
    mean over the views of each one's best, in which a view that missed it counts as 0.
    """
    boxes, scores, labels = map(torch.cat, zip(*views))
    if not len(boxes):
        return boxes, scores, labels
    picks = batched_nms(boxes, scores, labels, iou)

    def picks_of(rows: Tensor) -> Tensor:
        overlaps = box_iou(boxes[rows], boxes[picks])
        overlaps = torch.where(labels[rows, None] == labels[picks], overlaps, -1)
        # Where none is near, NMS rounded the other way, and the nearest is the one.
        ranks = torch.where(overlaps > iou, 2, overlaps)
        return torch.where(rows[:, None] == picks, 3, ranks).argmax(dim=1)

    owners = torch.cat([*map(picks_of, torch.arange(len(boxes)).to(picks).split(_BLOCK))])
    # As offsets from the pick, so that equal boxes give that very box.
    weights = scores.square()[:, None]
    terms = torch.cat([(boxes - boxes[picks][owners]) * weights, weights], dim=1)
    sums = terms.new_zeros(len(picks), 5).index_add_(0, owners, terms)
    means = boxes[picks] + sums[:, :4] / sums[:, 4:]

    view_of = torch.cat([torch.full_like(view[2], index) for index, view in enumerate(views)])
    best = scores.new_zeros(len(picks) * len(views))
    best.scatter_reduce_(0, owners * len(views) + view_of, scores, 'amax')
    fused, order = best.view(-1, len(views)).mean(dim=1).sort(descending=True, stable=True)
    return means[order], fused, labels[picks][order]
