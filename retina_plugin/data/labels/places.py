"""Where each image's boxes lie. A copy has them in the same places, and another frame does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from retina_plugin.data.images.look_alikes import NEIGHBOURS
from retina_plugin.data.labels.records import Split

_WHOLE = 65535  # An image's width or height, in the units of `Places.boxes`.
# Pixels of the smaller image, by which exporting moves a box's edge.
_ROUNDING_RESAVED = 1.05
_ROUNDING_RESIZED = 1.5


@dataclass(frozen=True, eq=False)
class Places:
    """The boxes of N images, with no classes.

    Attributes:
        sizes: (N, 2) widths and heights in pixels.
        counts: (N,) how many boxes each image has.
        boxes: (M, 4) uint16 xyxy, by image, in 65,535ths of its width and height.
    """

    sizes: np.ndarray
    counts: np.ndarray
    boxes: np.ndarray

    @classmethod
    def of(cls, split: Split) -> 'Places':
        sizes = split.images.size
        shares = split.boxes.xyxy / np.tile(sizes.clip(1), 2)[split.boxes.image]
        boxes = (shares.clip(0, 1) * _WHOLE).round().astype('<u2')
        return cls(sizes, np.diff(split.starts), boxes)

    @classmethod
    def joined(cls, parts: Sequence['Places']) -> 'Places':
        return cls(
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.boxes for part in parts]),
        )

    def keep(self, keep: np.ndarray) -> 'Places':
        """Only the images where the mask `keep` is true."""
        return Places(self.sizes[keep], self.counts[keep], self.boxes[np.repeat(keep, self.counts)])

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self.counts, dtype=np.int64)]

    def shares(self, image: int) -> np.ndarray:
        """One image's (n, 4) boxes, from 0 to 1."""
        return self.boxes[self._starts[image] : self._starts[image + 1]] / _WHOLE

    @cached_property
    def summaries(self) -> np.ndarray:
        """(N, 5) the number of boxes and their mean corners, which don't depend on their order."""
        totals = np.zeros((len(self.boxes) + 1, 4), np.int64)
        np.cumsum(self.boxes, axis=0, dtype=np.int64, out=totals[1:])
        means = np.diff(totals[self._starts], axis=0) / self.counts.clip(1)[:, None] / _WHOLE
        return np.column_stack([self.counts, means])


def same_boxes(ours: Places, theirs: Places, count: int = NEIGHBOURS) -> np.ndarray:
    """(P, 2) each image of `ours`, with up to `count` of `theirs` that have its boxes."""
    asking = np.flatnonzero(ours.counts)
    boxed = np.flatnonzero(theirs.counts)
    if not len(asking) or not len(boxed):
        return np.empty((0, 2), np.int64)
    # A tree can't divide equal points, and a still object gives thousands of them.
    jitter = np.random.default_rng(0).random((len(boxed), 5)) * 1e-6
    ranks = range(1, min(count, len(boxed)) + 1)
    tree = KDTree(theirs.summaries[boxed] + jitter)
    reach = _ROUNDING_RESIZED / max(min(ours.sizes[asking].min(), theirs.sizes[boxed].min()), 2)
    gaps, nearest = tree.query(
        ours.summaries[asking], ranks, eps=0.5, p=np.inf, distance_upper_bound=1.5 * reach
    )
    rows, ranked = np.nonzero(np.isfinite(gaps))
    pairs = np.column_stack([asking[rows], boxed[nearest[rows, ranked]]])
    apart = np.abs(ours.summaries[pairs[:, 0]] - theirs.summaries[pairs[:, 1]])
    near = (apart[:, 1:] <= _rounding(ours, theirs, pairs)).all(axis=1) & (apart[:, 0] == 0)
    return pairs[near][have_same_boxes(ours, theirs, pairs[near])]


def have_same_boxes(ours: Places, theirs: Places, pairs: np.ndarray) -> np.ndarray:
    """(P,) whether both images of a pair have boxes, and all of them in the same places."""
    counts = ours.counts[pairs[:, 0]]
    same = (counts > 0) & (counts == theirs.counts[pairs[:, 1]])
    for index in np.flatnonzero(same):
        only_ours, only_theirs = unmatched_boxes(ours, theirs, pairs[index])
        same[index] = not len(only_ours) and not len(only_theirs)
    return same


def unmatched_boxes(
    ours: Places, theirs: Places, pair: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes of each image of a pair that the other has in no such place, from 0 to 1."""
    first = ours.shares(pair[0])
    second = theirs.shares(pair[1])
    if not len(first) or not len(second):
        return first, second
    rounding = _rounding(ours, theirs, pair)
    if len(first) == len(second) and (np.abs(first - second) <= rounding).all():
        return first[:0], second[:0]  # Most copies keep the order too.
    first_gaps, _ = KDTree(second / rounding).query(first / rounding, p=np.inf)
    second_gaps, _ = KDTree(first / rounding).query(second / rounding, p=np.inf)
    return first[first_gaps > 1], second[second_gaps > 1]


def _rounding(ours: Places, theirs: Places, pairs: np.ndarray) -> np.ndarray:
    """(..., 4) how far each edge of a box may lie from its copy's, as a share of the image."""
    first = ours.sizes[pairs[..., 0]]
    second = theirs.sizes[pairs[..., 1]]
    is_resized = (first != second).any(axis=-1, keepdims=True)
    pixels = np.where(is_resized, _ROUNDING_RESIZED, _ROUNDING_RESAVED)
    return np.tile(pixels / np.minimum(first, second).clip(1) + 1 / _WHOLE, 2)
