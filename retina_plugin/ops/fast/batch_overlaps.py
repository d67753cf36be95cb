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
        anchor_columns = (*anchors.columns[CORNERS], batch_areas[:, None])
        return best_overlaps(iou(box_columns, anchor_columns), claim_iou, claim_ties)

    def by_blocks(box_columns: Tensor, batch_areas: Tensor) -> Overlaps:
        by_image = []
        for image, image_areas in enumerate(batch_areas):
            runs = anchors.runs.clone()
            runs[AREA].view(-1)[: len(anchors)] = image_areas
            image_boxes = box_columns[:, image, :, 0]
            by_image.append(
                block_overlaps(runs, anchors.hulls, image_boxes, object_iou, claim_iou, claim_ties)
            )
        # The last run is filled up past the last anchor.
        return Overlaps(*(torch.stack(field)[:, : len(anchors)] for field in zip(*by_image)))

    if sparse:
        compare = by_blocks
        entries_per_box = 2 * anchors.hulls.shape[1]  # It keeps about two values for each run.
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
    best_iou, best_box, claimant = (field[chunk.images] for field in total)
    torch.where(new.iou > best_iou, new.best_box + chunk.first_box, best_box, out=best_box)
    torch.where(new.claimant != NO_BOX, new.claimant + chunk.first_box, claimant, out=claimant)
    torch.maximum(best_iou, new.iou, out=best_iou)
