"""An image's pixels in an `ExtraView`, and how that view's boxes join the main view's."""

import itertools
from dataclasses import replace

import numpy as np

from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.images.input import ExtraView
from retina_plugin.runtime.images.raster import Raster
from retina_plugin.runtime.images.resizing import ResizeRule, resize
from retina_plugin.runtime.images.values import Block, Size
from retina_plugin.runtime.merging import areas, overlaps
from retina_plugin.runtime.tiles import tile_windows

_STRIPE = 16_000_000  # Pixels of the image that are read at once.
_SAME_OBJECT = 0.5  # The IoU of two views' boxes.
_AS_SURE = 0.5  # An extra view's box wins with this share of its rival's score.
_INSIDE = 0.8  # A fragment has this share of its area in the whole object's box.
_FRAGMENT = 0.5  # And its longer side is this share of the view's limit, or more.
_BLURRED = 2 / 3  # Under this share of a finer view's limit, only that view answers.


class ZoomedPart:
    """A part of an image, at the size that the network is to be given. It reads as a `Raster`."""

    def __init__(self, part: Raster, zoom: float) -> None:
        self._part = part
        width, height = part.size
        self.size: Size = max(round(width * zoom), 1), max(round(height * zoom), 1)
        self.factors = np.tile(np.divide(self.size, part.size), 2)  # For xyxy boxes.

    def unzoomed(self, found: Boxes) -> Boxes:
        """Boxes in these pixels, as boxes in the part's own."""
        return replace(found, boxes=(found.boxes / self.factors).astype(np.float32))

    def read(self, *, bgr: bool = False) -> Block:
        """The (H, W, 3) uint8 pixels, and the no-data mask if there is one."""
        width, height = self.size
        own_width, own_height = self._part.size
        pixels = np.empty((height, width, 3), np.uint8)
        no_data = np.zeros((height, width), bool)
        interpolation = 'area' if width < own_width else 'bilinear'
        rows_at_once = max(_STRIPE * height // (own_width * own_height), 1)
        edges = [*range(0, height, rows_at_once), height]
        for top, bottom in itertools.pairwise(edges):
            window = 0, top * own_height // height, own_width, bottom * own_height // height
            stripe, mask = self._part.read(window, bgr=bgr)
            size = width, bottom - top
            pixels[top:bottom] = resize(stripe, ResizeRule(size, False, interpolation))
            if mask is not None:
                no_data[top:bottom] = _resized_mask(mask, size)
        return pixels, no_data if no_data.any() else None


def _resized_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    width, height = size
    rows = (np.arange(height) + 0.5) * mask.shape[0] / height
    columns = (np.arange(width) + 0.5) * mask.shape[1] / width
    return mask[np.ix_(rows.astype(int), columns.astype(int))]


def rule_for(image: Raster | ZoomedPart, rule: ResizeRule | None) -> ResizeRule | None:
    """What is left to do of a model's resize rule. A zoomed part is only padded."""
    if rule is None or not isinstance(image, ZoomedPart):
        return rule
    return replace(rule, scale=None, factor=None)


def window_side(zoom: float, tile: int) -> int:
    """How many of an image's pixels a tile spans at this zoom."""
    return max(round(tile / zoom), 4)


def zoomed_windows(size: Size, zoom: float, tile: int) -> np.ndarray:
    """(T, 4) the windows on an image that become its tiles at this zoom."""
    return tile_windows(*size, window_side(zoom, tile))


def join_view(found: Boxes, extra: Boxes, view: ExtraView, factor: float) -> Boxes:
    """Add to `found` the boxes that an extra view answers for, with one box for each object.

    Where both have an object, the view that suits its size wins, unless it is far less sure.

    Args:
        found, extra: Best first, in the image's pixels. So is the result.
        factor: What turns those pixels into the main view's.
    """
    extra = extra.select(view.answers_for(_sizes(extra) * factor))
    if view.is_finer:
        found = found.select(_sizes(found).min(axis=1) * factor >= _BLURRED * view.limit)
    found, extra = _without_duplicates(found, extra)
    if not view.is_finer:
        found = _without_fragments(found, extra, _FRAGMENT * view.limit / factor)
    both = Boxes(
        np.concatenate([found.boxes, extra.boxes]),
        np.concatenate([found.scores, extra.scores]),
        np.concatenate([found.labels, extra.labels]),
        capped=found.capped or extra.capped,
    )
    return both.best_first()


def _without_duplicates(found: Boxes, extra: Boxes) -> tuple[Boxes, Boxes]:
    """Of two boxes on one object, one is left, with the higher of their scores."""
    found_kept = np.ones(len(found), bool)
    extra_kept = np.ones(len(extra), bool)
    scores = extra.scores.copy()
    for row, rival, _ in zip(*_overlaps_in_a_class(extra, found, _SAME_OBJECT)):
        if not (extra_kept[row] and found_kept[rival]):
            continue
        if extra.scores[row] >= _AS_SURE * found.scores[rival]:
            found_kept[rival] = False
            scores[row] = max(scores[row], found.scores[rival])
        else:
            extra_kept[row] = False
    return found.select(found_kept), replace(extra, scores=scores).select(extra_kept)


def _without_fragments(found: Boxes, whole: Boxes, shortest: float) -> Boxes:
    """A window that can't hold an object takes what it sees for one of about its own size.

    A box that is not `shortest` long stays, as it is likelier to be an object in front.
    """
    wholes, parts, iou = _overlaps_in_a_class(whole, found, 0)
    part_areas = areas(found.boxes[parts])
    shared_areas = (part_areas + areas(whole.boxes[wholes])) * iou / (1 + iou)
    is_inside = shared_areas >= _INSIDE * part_areas
    is_long = _sizes(found)[parts].max(axis=1) >= shortest
    is_beaten = whole.scores[wholes] >= _AS_SURE * found.scores[parts]
    kept = np.ones(len(found), bool)
    kept[parts[is_inside & is_long & is_beaten]] = False
    return found.select(kept)


def _overlaps_in_a_class(first: Boxes, second: Boxes, least: float) -> tuple[np.ndarray, ...]:
    rows, others, iou = overlaps(first.boxes, second.boxes, least)
    same = first.labels[rows] == second.labels[others]
    return rows[same], others[same], iou[same]


def _sizes(found: Boxes) -> np.ndarray:
    return found.boxes[:, 2:] - found.boxes[:, :2]
