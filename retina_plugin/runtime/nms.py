"""NMS without PyTorch, for an ONNX file that gives only candidates."""

from dataclasses import replace

import cv2
import numpy as np

from retina_plugin.runtime.boxes import Boxes, to_xywh
from retina_plugin.runtime.cap import SOFT_CANDIDATES
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.merging import pairwise_iou


def suppress(candidates: Boxes, decoding: Decoding) -> Boxes:
    """What MMDetection's NMS or soft-NMS keeps, best first."""
    if decoding.soft:
        return _soft_nms(candidates.best_first().select(slice(SOFT_CANDIDATES)), decoding)
    rows = cv2.dnn.NMSBoxesBatched(
        to_xywh(candidates.boxes.astype(float)),  # type: ignore[arg-type]
        candidates.scores,  # type: ignore[arg-type]
        _groups(candidates, decoding),  # type: ignore[arg-type]
        score_threshold=0,
        nms_threshold=float(decoding.iou or 0),
    )
    return candidates.select(np.array(rows, int))


def _soft_nms(candidates: Boxes, decoding: Decoding) -> Boxes:
    """Take the best box, lower the scores of those that it overlaps, and so on (Bodla et al.)."""
    groups = _groups(candidates, decoding)
    scores = candidates.scores.copy()
    waiting = np.arange(len(candidates))
    kept: list[int] = []
    while len(waiting) and len(kept) <= decoding.max_detections:
        best = waiting[scores[waiting].argmax()]
        kept.append(best)
        waiting = waiting[waiting != best]
        rivals = waiting[groups[waiting] == groups[best]]
        iou = pairwise_iou(candidates.boxes[[best]], candidates.boxes[rivals])[0]
        scores[rivals] *= _decay(np.nan_to_num(iou), decoding)
        waiting = waiting[scores[waiting] >= decoding.soft_min_score]
    return replace(candidates, scores=scores).select(np.array(kept, int))


def _decay(iou: np.ndarray, decoding: Decoding) -> np.ndarray:
    if decoding.soft == 'gaussian':
        return np.exp(-iou * iou / decoding.sigma)
    lowered = 1 - iou if decoding.soft == 'linear' else 0
    return np.where(iou < decoding.iou, 1, lowered)


def _groups(candidates: Boxes, decoding: Decoding) -> np.ndarray:
    """(N,) int32. A box suppresses only those of its own group."""
    if decoding.class_agnostic:
        return np.zeros(len(candidates), np.int32)
    return candidates.labels.astype(np.int32)
