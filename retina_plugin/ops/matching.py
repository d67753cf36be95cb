"""Sorting anchors into object, background and ignore."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.overlap_blocks import as_runs, block_overlaps, hulls
from retina_plugin.ops.overlaps import NONE, Overlaps, columns, dense_overlaps, intersection

_MATRIX = 1 << 23  # Entries in the largest matrix built. It bounds memory at any number of boxes.


class AnchorState(IntEnum):
    """An ignored anchor adds no loss and gets no gradient."""

    IGNORE = -1
    BACKGROUND = 0
    OBJECT = 1


@dataclass(frozen=True)
class Rules:
    """The thresholds of matching. The defaults are stock MMDetection's for RetinaNet."""

    object_iou: float = 0.5  # Object from here up.
    background_iou: tuple[float, float] = (0.0, 0.4)  # Background from the first, below the second.
    background_inclusive: bool = False  # Background at the second too.
    claim_iou: float = 0.0  # A box claims its best anchors from this IoU up; inf for never.
    claim_ties: bool = True  # It claims all that tie, not just the first.
    region_iof: float = -1.0  # If above 0: ignore an anchor that a region covers by more.
    region_share_of_anchor: bool = True  # That share is of the anchor's area, not the region's.


class Matches(NamedTuple):
    """The outcome for each anchor."""

    state: Tensor  # int8 AnchorState.
    box: Tensor  # The index of an object anchor's box. Elsewhere it means nothing.
    iou: Tensor  # The best IoU with any box, or -1 where the anchor was left out.


class Anchors:
    """(N, 4) xyxy anchors, with what matching derives from them, for use on many images."""

    def __init__(self, boxes: Tensor) -> None:
        self.boxes = boxes
        self.runs = as_runs(columns(boxes))
        self.columns = self.runs.flatten(1)[:, : len(boxes)]

    def __len__(self) -> int:
        return len(self.boxes)

    @cached_property
    def centres(self) -> Tensor:
        """(2, N) x and y."""
        return (self.columns[:2] + self.columns[2:4]) / 2

    @cached_property
    def hulls(self) -> Tensor:
        """(4, runs) corners."""
        return hulls(self.runs)


def match(
    anchors: Anchors,
    boxes: Tensor,
    rules: Rules,
    regions: Tensor | None = None,
    excluded: Tensor | None = None,
    sparse: bool = False,
) -> Matches:
    """Give each anchor a state, and each object anchor a box.

    Args:
        boxes: (M, 4) xyxy. One that is empty, inverted or not finite matches nothing.
        regions: (R, 4) xyxy ignore regions, such as crowds.
        excluded: (N,) bool, anchors to ignore whatever they overlap, such as those on padding.
        sparse: Skip the anchors that a box can't reach. For CPU tensors only.
    """
    if rules.region_iof > 0 and regions is not None and len(regions):
        covered = _in_regions(anchors, regions, rules)
        excluded = covered if excluded is None else excluded | covered
    iou, nearest, claimant = _overlaps(anchors, boxes, rules, excluded, sparse)

    low, high = rules.background_iou
    is_background = (iou >= low) & (iou <= high if rules.background_inclusive else iou < high)
    if not len(boxes):
        is_background.fill_(True)
    claimed = claimant != NONE
    is_object = claimed | ((iou >= rules.object_iou) & (iou > 0))

    state = torch.full_like(iou, AnchorState.IGNORE, dtype=torch.int8)
    state.masked_fill_(is_background, AnchorState.BACKGROUND)
    state.masked_fill_(is_object, AnchorState.OBJECT)
    if excluded is not None:
        state.masked_fill_(excluded, AnchorState.IGNORE)
        iou.masked_fill_(excluded, -1)
    return Matches(state, torch.where(claimed, claimant, nearest), iou)


def _in_regions(anchors: Anchors, regions: Tensor, rules: Rules) -> Tensor:
    covered = torch.zeros(len(anchors), dtype=torch.bool, device=regions.device)
    for some in columns(regions)[:, :, None].split(chunk_size(len(anchors)), dim=1):
        area = anchors.columns[4] if rules.region_share_of_anchor else some[4]
        share = intersection(some, anchors.columns[:, None]).div_(area.clamp(min=1e-6))
        covered |= share.amax(dim=0) > rules.region_iof
    return covered


def chunk_size(rows: int) -> int:
    """How many boxes to compare at once with `rows` anchors."""
    return max(1, _MATRIX // max(1, rows))


def _overlaps(
    anchors: Anchors, boxes: Tensor, rules: Rules, excluded: Tensor | None, sparse: bool
) -> Overlaps:
    """The overlaps with all boxes, gathered a chunk of boxes at a time."""
    count, runs = len(anchors), anchors.runs
    if not count or not len(boxes):
        none = torch.full((count,), NONE, device=runs.device)
        return Overlaps(runs.new_zeros(count), none, none)
    if excluded is not None:
        # An infinite area gives an IoU of 0, so a box looks elsewhere for its best anchor.
        runs = runs.clone()
        runs[4].view(-1)[:count].masked_fill_(excluded, torch.inf)

    def compare(some: Tensor) -> Overlaps:
        claims = rules.claim_iou, rules.claim_ties
        if sparse:
            return block_overlaps(runs, anchors.hulls, some, rules.object_iou, *claims)
        return dense_overlaps(runs.flatten(1), some, *claims)

    step = chunk_size(2 * runs.shape[1] if sparse else count)
    chunks = columns(boxes).to(runs.dtype).split(step, dim=1)
    total = compare(chunks[0])
    for number, some in enumerate(chunks[1:], start=1):
        new = compare(some)
        total = Overlaps(
            torch.maximum(total.iou, new.iou),
            torch.where(new.iou > total.iou, new.nearest + number * step, total.nearest),
            torch.where(new.claimant != NONE, new.claimant + number * step, total.claimant),
        )
    return Overlaps(*(values[:count] for values in total))
