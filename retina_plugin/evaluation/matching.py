"""COCO's rule for which detection finds which box, run on the pairs that overlap.

pycocotools visits every class in every image, and keeps each one's whole table of overlaps. Here
time and memory follow the overlapping pairs, however many classes or boxes an image has.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pycocotools import mask

from retina_plugin.evaluation.columns import Labelled, Ranked
from retina_plugin.runtime.boxes import to_xywh

NO_BOX = -1
_BLOCK = 256  # Detections compared at once.


@dataclass(frozen=True)
class Pairs:
    """Rows of `Ranked` and of `Labelled` that overlap. With a crowd, `iou` is the share inside."""

    detections: np.ndarray
    boxes: np.ndarray
    iou: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> 'Pairs':
        return Pairs(self.detections[rows], self.boxes[rows], self.iou[rows])

    def ranked(self, ignored: np.ndarray) -> 'Pairs':
        """By detection, then as it prefers: a box that counts, the closest, the later of equals."""
        return self[np.lexsort((-self.boxes, -self.iou, ignored[self.boxes], self.detections))]


def overlapping(
    labelled: Labelled, found: Ranked, same_class: float, other_class: float = np.inf
) -> Pairs:
    """The pairs in one image whose IoU reaches `same_class` or `other_class`."""
    parts = [(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64), np.zeros(0))]
    truth = to_xywh(labelled.boxes)
    crowd = labelled.crowd.astype(np.uint8)
    for detections, boxes in _blocks(labelled, found):
        iou = np.asarray(mask.iou(to_xywh(found.boxes[detections]), truth[boxes], crowd[boxes]))  # type: ignore[arg-type]
        same = found.labels[detections, None] == labelled.labels[boxes]
        rows, columns = np.nonzero(iou >= np.where(same, same_class, other_class))
        parts.append((detections[rows], boxes[columns], iou[rows, columns]))
    return Pairs(*map(np.concatenate, zip(*parts)))


def _blocks(labelled: Labelled, found: Ranked) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Detections, with the boxes that they might touch. A crowded image is taken in strips."""
    by_image = np.argsort(found.images, kind='stable')
    images, firsts, counts = np.unique(labelled.images, return_index=True, return_counts=True)
    starts, ends = np.searchsorted(found.images[by_image], [images, images + 1])
    for first, count, start, end in zip(firsts, counts, starts, ends):
        detections = by_image[start:end]
        boxes = np.arange(first, first + count)
        if len(detections) > _BLOCK:
            axis = np.ptp(found.boxes[detections, :2], axis=0).argmax()
            detections = detections[np.argsort(found.boxes[detections, axis])]
            low, high = labelled.boxes[boxes, axis], labelled.boxes[boxes, axis + 2]
            for strip in np.array_split(detections, len(detections) // _BLOCK + 1):
                near = (high >= found.boxes[strip, axis].min()) & (
                    low <= found.boxes[strip, axis + 2].max()
                )
                if near.any():
                    yield strip, boxes[near]
        elif len(detections):
            yield detections, boxes


def first_come(pairs: Pairs, crowd: np.ndarray) -> Pairs:
    """Give each detection its first box that is still free. A crowd is never used up.

    A detection's pairs must be together, and the earlier detection chooses first.
    """
    chosen = []
    taken = bytearray(len(crowd))
    served = None
    rows = zip(pairs.detections.tolist(), pairs.boxes.tolist(), crowd[pairs.boxes].tolist())
    for row, (detection, box, is_crowd) in enumerate(rows):
        if detection != served and not taken[box]:
            chosen.append(row)
            served = detection
            taken[box] = not is_crowd
    return pairs[np.array(chosen, dtype=np.int64)]


def marked(rows: np.ndarray, length: int) -> np.ndarray:
    """A mask that is true at `rows`."""
    marks = np.zeros(length, dtype=bool)
    marks[rows] = True
    return marks
