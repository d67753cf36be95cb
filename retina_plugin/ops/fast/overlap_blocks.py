"""One image's `best_overlaps`, in time that follows the boxes' footprint.

Anchors come in grid order, so a run of them covers a small patch of the image. Each run is
compared only with the boxes that touch its hull. In any other order the result is the same, and
less work is skipped.
"""

import torch
from torch import Tensor

from retina_plugin.ops.overlaps import NONE, Overlaps, iou

RUN = 64  # Anchors in a run.
_BATCH = 1 << 18  # IoUs computed at once.


def as_runs(anchors: Tensor) -> Tensor:
    """(5, N) columns as (5, runs, RUN), filled up with copies of the last that match nothing."""
    filler = anchors[:, -1:].repeat(1, -anchors.shape[1] % RUN)
    filler[4] = torch.inf
    return torch.cat([anchors, filler], dim=1).view(5, -1, RUN)


def hulls(runs: Tensor) -> Tensor:
    """(4, runs) corners of the rectangle around each run."""
    return torch.cat([runs[:2].amin(dim=2), runs[2:4].amax(dim=2)])


def _sweep(runs: Tensor, boxes: Tensor, run: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
    """The best IoU of each anchor (runs, RUN) and of each (run, box) pair, sorted by run."""
    anchor_best = runs.new_zeros(runs.shape[1:])
    pair_best = runs.new_empty(len(run))
    touched, counts = run.unique_consecutive(return_counts=True)
    starts = counts.cumsum(0) - counts
    # Runs with about as many boxes share a batch, where the shorter lists repeat their last box.
    counts, order = counts.sort(descending=True)
    touched, starts, widths = touched[order], starts[order], counts.tolist()
    done = 0
    while done < len(widths):
        batch = slice(done, done + max(1, _BATCH // (widths[done] * RUN)))
        pairs = starts[batch, None] + torch.arange(widths[done]).minimum(counts[batch, None] - 1)
        overlap = iou(boxes[:, box[pairs], None], runs.index_select(1, touched[batch])[:, :, None])
        anchor_best[touched[batch]] = overlap.amax(dim=1)
        pair_best[pairs] = overlap.amax(dim=2)
        done = batch.stop
    return anchor_best, pair_best


def block_overlaps(
    runs: Tensor, hull: Tensor, boxes: Tensor, object_iou: float, claim_iou: float, ties: bool
) -> Overlaps:
    """What `best_overlaps` gives, for the anchors in `runs`, filler included."""
    x1, y1, x2, y2 = hull[:, :, None]
    touches = (x1 < boxes[2]) & (x2 > boxes[0]) & (y1 < boxes[3]) & (y2 > boxes[1])
    run, box = touches.nonzero(as_tuple=True)
    anchor_best, pair_best = _sweep(runs, boxes, run, box)
    box_best = boxes.new_zeros(boxes.shape[1]).scatter_reduce_(0, box, pair_best, 'amax')
    box_best[(box_best <= 0) | (box_best < claim_iou)] = torch.nan  # Equal to no IoU.

    # Finding where a maximum lies is slow, so only the pairs that can decide an anchor are
    # looked at again.
    count = anchor_best.numel()
    nearest = torch.full((count,), boxes.shape[1] - 1)
    claimant = torch.full((count,), NONE)
    first = torch.full((boxes.shape[1],), count)
    deciding = ((pair_best >= object_iou) | (pair_best == box_best[box])).nonzero()[:, 0]
    for pairs in deciding.split(_BATCH // RUN):
        these_runs, these_boxes = run[pairs], box[pairs]
        overlap = iou(boxes[:, these_boxes, None], runs.index_select(1, these_runs))
        wins = (overlap == anchor_best.index_select(0, these_runs)) & (overlap >= object_iou)
        pair, place = wins.nonzero(as_tuple=True)
        nearest.scatter_reduce_(0, these_runs[pair] * RUN + place, these_boxes[pair], 'amin')
        pair, place = (overlap == box_best[these_boxes, None]).nonzero(as_tuple=True)
        claimed = these_runs[pair] * RUN + place
        if ties:
            claimant.scatter_reduce_(0, claimed, these_boxes[pair], 'amax')
        else:
            first.scatter_reduce_(0, these_boxes[pair], claimed, 'amin')
    claiming = (first < count).nonzero()[:, 0]
    claimant.scatter_reduce_(0, first[claiming], claiming, 'amax')
    return Overlaps(anchor_best.view(-1), nearest, claimant)
