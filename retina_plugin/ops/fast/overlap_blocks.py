"""One image's `best_overlaps`, computed only for the anchors that are near each box.

A run is `RUN_LENGTH` consecutive anchors, and its hull is the rectangle around them. Anchors come
in grid order, so a hull is a small patch of the image. Each run is compared only with the boxes
that touch its hull. Anchors in any other order give the same result, but less work is skipped.
"""

import torch
from torch import Tensor

from retina_plugin.ops.overlaps import (
    AREA,
    BOTTOM_RIGHT,
    NO_BOX,
    TOP_LEFT,
    X1,
    X2,
    Y1,
    Y2,
    Overlaps,
    iou,
)

RUN_LENGTH = 64
IOUS_AT_ONCE = 1 << 18


def as_runs(anchors: Tensor) -> Tensor:
    """(5, N) columns as (5, runs, RUN_LENGTH), filled up with anchors that match nothing."""
    missing = -anchors.shape[1] % RUN_LENGTH  # Up to the next multiple.
    filler = anchors[:, -1:].repeat(1, missing)
    filler[AREA] = torch.inf  # That gives an IoU of 0.
    return torch.cat([anchors, filler], dim=1).view(5, -1, RUN_LENGTH)


def hulls_of(runs: Tensor) -> Tensor:
    """(4, runs) corners of the rectangle around each run."""
    return torch.cat([runs[TOP_LEFT].amin(dim=2), runs[BOTTOM_RIGHT].amax(dim=2)])


def block_overlaps(
    runs: Tensor,
    hulls: Tensor,
    boxes: Tensor,
    object_iou: float,
    claim_iou: float,
    claim_ties: bool,
) -> Overlaps:
    """What `best_overlaps` gives for (5, M) boxes and the anchors in `runs`, filler included."""
    pair_run, pair_box = _touching_pairs(hulls, boxes)
    best_iou_of_anchor, best_iou_of_pair = _best_ious(runs, boxes, pair_run, pair_box)
    anchor_count = best_iou_of_anchor.numel()
    box_count = boxes.shape[1]

    # A box claims the anchors at which it has its best IoU.
    claimed_iou = boxes.new_zeros(box_count)
    claimed_iou.scatter_reduce_(0, pair_box, best_iou_of_pair, 'amax')
    claims_nothing = (claimed_iou <= 0) | (claimed_iou < claim_iou)
    claimed_iou[claims_nothing] = torch.nan  # No IoU is equal to NaN.

    # Finding where a maximum lies is slow, so only the pairs that can decide an anchor's box are
    # compared again.
    has_object_anchor = best_iou_of_pair >= object_iou
    has_claimed_anchor = best_iou_of_pair == claimed_iou[pair_box]  # False if it claims nothing.
    can_decide = has_object_anchor | has_claimed_anchor
    # This starts at the highest index, so that the scatter-min below keeps the first of tied boxes.
    best_box = torch.full((anchor_count,), box_count - 1)
    claimant = torch.full((anchor_count,), NO_BOX)
    # Without `claim_ties`, each box's first best anchor. `anchor_count` stands for none.
    first_claimed = torch.full((box_count,), anchor_count)
    deciding_pairs = can_decide.nonzero()[:, 0]
    for pairs in deciding_pairs.split(IOUS_AT_ONCE // RUN_LENGTH):
        run = pair_run[pairs]
        box = pair_box[pairs]
        overlap = iou(boxes[:, box, None], runs.index_select(1, run))  # (pairs, RUN_LENGTH)

        is_best = (overlap == best_iou_of_anchor.index_select(0, run)) & (overlap >= object_iou)
        anchors, their_boxes = _marked_anchors(is_best, run, box)
        best_box.scatter_reduce_(0, anchors, their_boxes, 'amin')

        is_claimed = overlap == claimed_iou[box, None]
        anchors, their_boxes = _marked_anchors(is_claimed, run, box)
        if claim_ties:
            claimant.scatter_reduce_(0, anchors, their_boxes, 'amax')
        else:
            first_claimed.scatter_reduce_(0, their_boxes, anchors, 'amin')

    if not claim_ties:
        claiming_boxes = (first_claimed < anchor_count).nonzero()[:, 0]
        claimant.scatter_reduce_(0, first_claimed[claiming_boxes], claiming_boxes, 'amax')
    return Overlaps(best_iou_of_anchor.view(-1), best_box, claimant)


def _touching_pairs(hulls: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
    """The run and the box of each pair in which the box touches the run's hull, sorted by run."""
    left, top, right, bottom = hulls[:, :, None]  # Each is (runs, 1).
    boxes = boxes[:, None, :]  # (5, 1, M)
    meets_in_x = (left < boxes[X2]) & (right > boxes[X1])
    meets_in_y = (top < boxes[Y2]) & (bottom > boxes[Y1])
    return (meets_in_x & meets_in_y).nonzero(as_tuple=True)


def _best_ious(
    runs: Tensor, boxes: Tensor, pair_run: Tensor, pair_box: Tensor
) -> tuple[Tensor, Tensor]:
    """Each anchor's best IoU as (runs, RUN_LENGTH), and the best IoU within each run-box pair."""
    best_iou_of_anchor = runs.new_zeros(runs.shape[1:])
    best_iou_of_pair = runs.new_empty(len(pair_run))

    touched_runs, pair_counts = pair_run.unique_consecutive(return_counts=True)
    first_pairs = pair_counts.cumsum(0) - pair_counts
    # Batch together the runs that touch about as many boxes. Within a batch, a run with fewer
    # pairs than the others is padded by repeating its last pair.
    pair_counts, order = pair_counts.sort(descending=True)
    touched_runs = touched_runs[order]
    first_pairs = first_pairs[order]

    start = 0
    while start < len(touched_runs):
        most_pairs = int(pair_counts[start])
        stop = start + max(1, IOUS_AT_ONCE // (most_pairs * RUN_LENGTH))
        run = touched_runs[start:stop]
        last_offsets = pair_counts[start:stop, None] - 1
        offsets = torch.minimum(torch.arange(most_pairs), last_offsets)
        pairs = first_pairs[start:stop, None] + offsets  # (runs, most_pairs)
        box_columns = boxes[:, pair_box[pairs], None]  # (5, runs, most_pairs, 1)
        anchor_columns = runs.index_select(1, run)[:, :, None]  # (5, runs, 1, RUN_LENGTH)
        overlap = iou(box_columns, anchor_columns)
        best_iou_of_anchor[run] = overlap.amax(dim=1)
        best_iou_of_pair[pairs] = overlap.amax(dim=2)
        start = stop
    return best_iou_of_anchor, best_iou_of_pair


def _marked_anchors(marked: Tensor, run: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
    """The anchor and the box of each mark in a (pairs, RUN_LENGTH) mask."""
    pair, place_in_run = marked.nonzero(as_tuple=True)
    return run[pair] * RUN_LENGTH + place_in_run, box[pair]
