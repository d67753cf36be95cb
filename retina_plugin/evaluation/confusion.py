"""Which class each labelled box was taken for."""

from collections.abc import Sequence

import numpy as np
from pycocotools import mask

from retina_plugin.evaluation.records import ImageResult, to_xywh
from retina_plugin.evaluation.scoring import MATCH_IOU


def confusion_matrix(results: Sequence[ImageResult], thresholds: np.ndarray) -> np.ndarray:
    """Counts, (C + 1, C + 1), of labelled class (row) against detected class (column).

    The last column is boxes that were missed, and the last row is detections of nothing.
    `thresholds` is (C,). The diagonal equals the true positives behind precision and recall.
    """
    nothing = len(thresholds)
    counts = np.zeros((nothing + 1, nothing + 1), dtype=np.int64)
    for result in results:
        truth = result.truth
        order = np.argsort(-result.scores, kind='stable')
        order = order[result.scores[order] >= thresholds[result.labels[order]]]
        labels = result.labels[order]
        overlap = np.zeros((len(order), len(truth.boxes)))
        if overlap.size:
            found, crowd = to_xywh(result.boxes[order]), truth.crowd.astype(np.uint8).tolist()
            overlap = np.asarray(mask.iou(found, to_xywh(truth.boxes), crowd))
        same = labels[:, None] == truth.labels
        waiting, free = np.ones(len(order), dtype=bool), np.ones(len(truth.boxes), dtype=bool)
        # The right class chooses first, so a wrong one can't take the box from under it.
        for allowed in (same & ~truth.ignored, same & truth.ignored, ~same & ~truth.ignored):
            for index in np.flatnonzero(waiting):
                candidates = overlap[index] * (allowed[index] & free)
                if candidates.max(initial=0) >= MATCH_IOU:
                    box = candidates.argmax()
                    waiting[index], free[box] = False, truth.crowd[box]
                    counts[truth.labels[box], labels[index]] += not truth.ignored[box]
        np.add.at(counts[nothing], labels[waiting], 1)
        np.add.at(counts[:, nothing], truth.labels[free & ~truth.ignored], 1)
    return counts
