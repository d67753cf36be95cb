"""A batch's `best_overlaps` in bounded memory, gathered a chunk of boxes at a time."""

import torch
from torch import Tensor

from retina_plugin.ops.boxes import Anchors, Chunk, PaddedBoxes
from retina_plugin.ops.fast.overlap_blocks import block_overlaps
from retina_plugin.ops.overlaps import AREA, CORNERS, NO_BOX, Overlaps, best_overlaps, iou


def batch_overlaps(
    anchors: Anchors,
    boxes: PaddedBoxes,
    excluded: Tensor | None,
    object_iou: float,
    claim_iou: float,
    claim_ties: bool,
    sparse: bool,
) -> Overlaps:
    """How each image's anchors overlap its boxes. `match` and `Rules` explain the arguments."""
    shape = (len(boxes.boxes), len(anchors))
    areas = anchors.columns[AREA].expand(shape)
    if excluded is not None:
        # An infinite area gives an IoU of 0, so a box looks elsewhere for its best anchor.
        areas = torch.where(excluded, torch.inf, areas)

    def by_matrix(box_columns: Tensor, batch_areas: Tensor) -> Overlaps:
        x1, y1, x2, y2 = anchors.columns[CORNERS]
        anchor_columns = (x1, y1, x2, y2, batch_areas[:, None, :])
        return best_overlaps(iou(box_columns, anchor_columns), claim_iou, claim_ties)

    def by_blocks(box_columns: Tensor, batch_areas: Tensor) -> Overlaps:
        by_image = []
        for image, image_areas in enumerate(batch_areas):
            runs = anchors.runs.clone()
            run_areas = runs[AREA].view(-1)
            run_areas[: len(anchors)] = image_areas  # This writes through the view, into `runs`.
            image_boxes = box_columns[:, image, :, 0]
            by_image.append(
                block_overlaps(runs, anchors.hulls, image_boxes, object_iou, claim_iou, claim_ties)
            )
        real_anchors = slice(0, len(anchors))  # Leaves out the filler at the end of the last run.
        return Overlaps(
            iou=torch.stack([found.iou for found in by_image])[:, real_anchors],
            best_box=torch.stack([found.best_box for found in by_image])[:, real_anchors],
            claimant=torch.stack([found.claimant for found in by_image])[:, real_anchors],
        )

    if sparse:
        compare = by_blocks
        run_count = anchors.hulls.shape[1]
        entries_per_box = 2 * run_count  # `block_overlaps` keeps about two values for each run.
    else:
        compare = by_matrix
        entries_per_box = len(anchors)

    total = None
    for chunk in boxes.chunks(entries_per_box):
        overlaps = compare(chunk.columns.to(areas.dtype), areas[chunk.images])
        if total is None:
            total = overlaps
        else:
            _merge_into(total, overlaps, chunk)
    if total is None:
        no_box = torch.full(shape, NO_BOX, device=areas.device)
        return Overlaps(areas.new_zeros(shape), no_box, no_box)
    return total


def _merge_into(total: Overlaps, new: Overlaps, chunk: Chunk) -> None:
    """Update `total` in place with a later chunk's overlaps."""
    # These are views, so writing to them updates `total`.
    best_iou = total.iou[chunk.images]
    best_box = total.best_box[chunk.images]
    claimant = total.claimant[chunk.images]

    is_better = new.iou > best_iou
    torch.where(is_better, new.best_box + chunk.first_box, best_box, out=best_box)
    is_claimed = new.claimant != NO_BOX
    torch.where(is_claimed, new.claimant + chunk.first_box, claimant, out=claimant)
    torch.maximum(best_iou, new.iou, out=best_iou)
