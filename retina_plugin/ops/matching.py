"""Sorting anchors into object, background and ignore, for a whole batch at once."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.boxes import Anchors, PaddedBoxes
from retina_plugin.ops.fast.batch_overlaps import batch_overlaps
from retina_plugin.ops.overlaps import AREA, NO_BOX, Overlaps, intersection


class AnchorState(IntEnum):
    """What an anchor is trained as."""

    IGNORE = -1  # It adds no loss and gets no gradient.
    BACKGROUND = 0  # It learns to score 0 in every class.
    OBJECT = 1  # It learns its box's class and offsets.


@dataclass(frozen=True)
class Rules:
    """The thresholds of matching. The defaults are stock MMDetection's for RetinaNet."""

    # An anchor is an object from this IoU up.
    object_iou: float = 0.5
    # An anchor is background if low <= IoU < high, for this (low, high).
    background_iou: tuple[float, float] = (0.0, 0.4)
    # Whether an anchor is background at exactly `high` too.
    background_inclusive: bool = False
    # A box claims its best anchor as an object, if their IoU is at least this. inf means never.
    claim_iou: float = 0.0
    # Whether a box claims all the anchors that tie for best, or only the first.
    claim_ties: bool = True
    # An anchor is ignored if an ignore region covers more than this share of it (intersection
    # over foreground). 0 or less turns ignore regions off.
    region_iof: float = -1.0
    # With False, that share is of the region's area instead of the anchor's.
    region_share_of_anchor: bool = True


class Matches(NamedTuple):
    """The (B, N) outcome for each image's anchors."""

    state: Tensor  # int8 AnchorState.
    box: Tensor  # The index of an object anchor's box. Elsewhere it means nothing.
    iou: Tensor  # The best IoU with any box, or -1 where the anchor was excluded.
    quality: Tensor | None = None  # From task-aligned matching: an object anchor's soft target.


def match(
    anchors: Anchors,
    boxes: PaddedBoxes,
    rules: Rules,
    regions: PaddedBoxes | None = None,
    excluded: Tensor | None = None,
    sparse: bool = False,
) -> Matches:
    """Give each anchor a state, and each object anchor a box.

    Args:
        regions: Ignore regions, such as crowds.
        excluded: (B, N) bool, anchors to ignore whatever they overlap, such as those on padding.
        sparse: Skip the anchors that a box can't reach. For CPU tensors only.
    """
    if rules.region_iof > 0 and regions is not None and any(regions.lengths):
        covered = _covered_by_regions(anchors, regions, rules)
        excluded = covered if excluded is None else excluded | covered
    overlaps = batch_overlaps(
        anchors,
        boxes,
        excluded,
        object_iou=rules.object_iou,
        claim_iou=rules.claim_iou,
        claim_ties=rules.claim_ties,
        sparse=sparse,
    )
    return assign_states(overlaps, rules, excluded)


def assign_states(overlaps: Overlaps, rules: Rules, excluded: Tensor | None) -> Matches:
    """The three states, from how each anchor overlaps the boxes. A later rule overrides."""
    iou = overlaps.iou
    is_claimed = overlaps.claimant != NO_BOX

    state = torch.full_like(iou, AnchorState.IGNORE, dtype=torch.int8)
    state.masked_fill_(_is_background(iou, rules), AnchorState.BACKGROUND)
    state.masked_fill_(_is_object(iou, rules) | is_claimed, AnchorState.OBJECT)
    if excluded is not None:
        state.masked_fill_(excluded, AnchorState.IGNORE)
        iou.masked_fill_(excluded, -1)

    box = torch.where(is_claimed, overlaps.claimant, overlaps.best_box)
    return Matches(state, box, iou)


def _is_object(iou: Tensor, rules: Rules) -> Tensor:
    if rules.object_iou > 0:
        return iou >= rules.object_iou
    return iou > 0  # Even with no threshold, an anchor has to touch its box.


def _is_background(iou: Tensor, rules: Rules) -> Tensor:
    low, high = rules.background_iou
    is_under_high = (iou <= high) if rules.background_inclusive else (iou < high)
    if low == 0 and high > 0:  # The usual case.
        return is_under_high
    # This range may leave out an IoU of 0, but an image with no box is still all background.
    is_empty_image = (iou <= 0).all(dim=-1, keepdim=True)
    return (is_under_high & (iou >= low)) | is_empty_image


def _covered_by_regions(anchors: Anchors, regions: PaddedBoxes, rules: Rules) -> Tensor:
    """(B, N) bool: the anchors that an ignore region covers."""
    covered = regions.boxes.new_zeros(len(regions.boxes), len(anchors), dtype=torch.bool)
    for chunk in regions.chunks(len(anchors)):
        area = anchors.columns[AREA] if rules.region_share_of_anchor else chunk.columns[AREA]
        shared_area = intersection(chunk.columns, anchors.columns)  # (images, regions, N)
        share = shared_area.div_(area.clamp(min=1e-6))
        is_covered = share.amax(dim=1) > rules.region_iof
        covered[chunk.images].logical_or_(is_covered)
    return covered
