"""Sorting anchors into object, background and ignore, for a whole batch at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from retina_plugin.ops.fast.overlap_blocks import as_runs, block_overlaps, hulls
from retina_plugin.ops.overlaps import NONE, Overlaps, best_overlaps, columns, intersection, iou

# Entries in the largest matrix built, for an image and for a batch. They bound the memory.
_MATRIX, _BATCH_MATRIX = 1 << 23, 1 << 26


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
    """The (B, N) outcome for each image's anchors."""

    state: Tensor  # int8 AnchorState.
    box: Tensor  # The index of an object anchor's box. Elsewhere it means nothing.
    iou: Tensor  # The best IoU with any box, or -1 where the anchor was left out.
    quality: Tensor | None = None  # From 0 to 1: how much an object anchor counts, if not fully.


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


class Padded(NamedTuple):
    """Each image's boxes, filled up to one length with empty ones."""

    boxes: Tensor  # (B, M, 4) xyxy. One that is empty, inverted or not finite matches nothing.
    lengths: Sequence[int]  # Past these there is only filler, which may be skipped.

    @classmethod
    def of_one(cls, boxes: Tensor) -> 'Padded':
        """A batch of one image, from its (M, 4) boxes."""
        return cls(boxes.reshape(1, -1, 4), [boxes.numel() // 4])

    def chunks(self, anchors: int) -> Iterator[tuple[slice, int, Tensor]]:
        """The boxes, few enough at a time to compare with that many anchors.

        Gives the images that the chunk has boxes of, the index of its first box, and its
        (5, images, boxes, 1) columns. The first chunk has every image.
        """
        if not anchors or not any(self.lengths):
            return
        images, all_columns = slice(0, len(self.boxes)), columns(self.boxes)[..., None]
        step = max(1, min(_MATRIX, _BATCH_MATRIX // len(self.boxes)) // anchors)
        for first in range(0, max(self.lengths), step):
            if first:
                left = [image for image, length in enumerate(self.lengths) if length > first]
                images = slice(left[0], left[-1] + 1)
            yield images, first, all_columns[:, images, first : first + step]


def match(
    anchors: Anchors,
    boxes: Padded,
    rules: Rules,
    regions: Padded | None = None,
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
        covered = in_regions(anchors, regions, rules)
        excluded = covered if excluded is None else excluded | covered
    return decide(_overlaps(anchors, boxes, rules, excluded, sparse), rules, excluded)


def decide(overlaps: Overlaps, rules: Rules, excluded: Tensor | None) -> Matches:
    """The three states, from how each anchor overlaps the boxes."""
    best, nearest, claimant = overlaps
    low, high = rules.background_iou
    is_background = best <= high if rules.background_inclusive else best < high
    if low > 0 or high == 0:  # Even so, an image with nothing in it is all background.
        is_background = (is_background & (best >= low)) | (best <= 0).all(dim=-1, keepdim=True)
    claimed = claimant != NONE
    is_object = claimed | (best >= rules.object_iou if rules.object_iou > 0 else best > 0)

    state = torch.full_like(best, AnchorState.IGNORE, dtype=torch.int8)
    state.masked_fill_(is_background, AnchorState.BACKGROUND)
    state.masked_fill_(is_object, AnchorState.OBJECT)
    if excluded is not None:
        state.masked_fill_(excluded, AnchorState.IGNORE)
        best.masked_fill_(excluded, -1)
    return Matches(state, torch.where(claimed, claimant, nearest), best)


def in_regions(anchors: Anchors, regions: Padded, rules: Rules) -> Tensor:
    """(B, N) bool: the anchors that an ignore region covers."""
    covered = regions.boxes.new_zeros(len(regions.boxes), len(anchors), dtype=torch.bool)
    for images, _, some in regions.chunks(len(anchors)):
        area = anchors.columns[4] if rules.region_share_of_anchor else some[4]
        share = intersection(some, anchors.columns).div_(area.clamp(min=1e-6))
        covered[images].logical_or_(share.amax(dim=1) > rules.region_iof)
    return covered


def _overlaps(
    anchors: Anchors, boxes: Padded, rules: Rules, excluded: Tensor | None, sparse: bool
) -> Overlaps:
    """The overlaps with all boxes, gathered a chunk of boxes at a time."""
    shape, claims = (len(boxes.boxes), len(anchors)), (rules.claim_iou, rules.claim_ties)
    areas = anchors.columns[4].expand(shape)
    if excluded is not None:
        # An infinite area gives an IoU of 0, so a box looks elsewhere for its best anchor.
        areas = torch.where(excluded, torch.inf, areas)

    def by_blocks(some: Tensor, area: Tensor) -> Overlaps:
        runs = anchors.runs.clone()
        runs[4].view(-1)[: len(area)] = area
        return block_overlaps(runs, anchors.hulls, some, rules.object_iou, *claims)

    def compare(some: Tensor, areas: Tensor) -> Overlaps:
        if not sparse:
            return best_overlaps(iou(some, (*anchors.columns[:4], areas[:, None])), *claims)
        each = map(by_blocks, some[..., 0].unbind(1), areas)
        return Overlaps(*(torch.stack(values)[:, : len(anchors)] for values in zip(*each)))

    total = None
    for images, first, some in boxes.chunks(2 * anchors.runs.shape[1] if sparse else len(anchors)):
        new = compare(some.to(areas.dtype), areas[images])
        if total is None:
            total = new
            continue
        best, nearest, claimant = (values[images] for values in total)
        torch.where(new.iou > best, new.nearest + first, nearest, out=nearest)
        torch.where(new.claimant != NONE, new.claimant + first, claimant, out=claimant)
        torch.maximum(best, new.iou, out=best)
    if total is None:
        none = torch.full(shape, NONE, device=areas.device)
        return Overlaps(areas.new_zeros(shape), none, none)
    return total
