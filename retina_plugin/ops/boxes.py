"""What matching is given: the anchors, and a batch's boxes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from retina_plugin.ops.fast.overlap_blocks import as_runs, hulls_of
from retina_plugin.ops.overlaps import as_columns, centres_of

# The most entries in one matrix of boxes by anchors. These limits bound matching's memory.
MATRIX_PER_IMAGE = 1 << 23
MATRIX_PER_BATCH = 1 << 26


class Anchors:
    """Anchors, with what matching derives from them, for use on many images.

    Attributes:
        boxes: (N, 4) xyxy.
        columns: (5, N) x1, y1, x2, y2 and area, as `ops/overlaps.py` takes them.
        runs: (5, runs, RUN_LENGTH): the columns, cut into runs of consecutive anchors for
            `block_overlaps`.
    """

    def __init__(self, boxes: Tensor) -> None:
        self.boxes = boxes
        self.runs = as_runs(as_columns(boxes))
        padded_columns = self.runs.flatten(1)  # A view, which ends in the last run's padding.
        self.columns = padded_columns[:, : len(boxes)]

    def __len__(self) -> int:
        return len(self.boxes)

    @cached_property
    def centres(self) -> Tensor:
        """(2, N) x and y."""
        return centres_of(self.columns)

    @cached_property
    def hulls(self) -> Tensor:
        """(4, runs) corners of the rectangle around each run."""
        return hulls_of(self.runs)


class Chunk(NamedTuple):
    """Some of the boxes of some of a batch's images."""

    images: slice
    first_box: int  # The index of the chunk's first box among an image's boxes.
    columns: Tensor  # (5, images, boxes, 1), so that they broadcast against anchors.


class PaddedBoxes(NamedTuple):
    """Each image's boxes, padded to one length with empty ones."""

    boxes: Tensor  # (B, M, 4) xyxy. One that is empty, inverted or not finite matches nothing.
    lengths: Sequence[int]  # Each image's number of boxes, not counting the padding.

    @classmethod
    def of_one(cls, boxes: Tensor) -> 'PaddedBoxes':
        """A batch of one image, from its (M, 4) boxes."""
        return cls(boxes.reshape(1, -1, 4), [boxes.numel() // 4])

    def chunks(self, anchor_count: int) -> Iterator[Chunk]:
        """The boxes, few enough at a time to compare with that many anchors.

        The first chunk has every image. A later chunk spans from the first to the last image that
        still has boxes.
        """
        if not anchor_count or not any(self.lengths):
            return
        batch_size = len(self.boxes)
        matrix_size = min(MATRIX_PER_IMAGE, MATRIX_PER_BATCH // batch_size)
        step = max(1, matrix_size // anchor_count)  # The boxes of an image that fit in a chunk.
        columns = as_columns(self.boxes)[..., None]
        yield Chunk(slice(0, batch_size), 0, columns[:, :, :step])
        for first_box in range(step, max(self.lengths), step):
            remaining = [image for image, length in enumerate(self.lengths) if length > first_box]
            images = slice(remaining[0], remaining[-1] + 1)
            yield Chunk(images, first_box, columns[:, images, first_box : first_box + step])
