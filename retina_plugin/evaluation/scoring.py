"""pycocotools' scoring, fed from memory."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from retina_plugin.evaluation.curves import Curve
from retina_plugin.evaluation.records import ImageResult, to_xywh

COCO_IOUS = tuple(np.linspace(0.5, 0.95, 10).tolist())
MATCH_IOU = 0.5  # For curves, thresholds and the confusion matrix.
_UNDEFINED = -1.0  # pycocotools' AP where there was nothing to find.
_ALL, _SMALL, _MEDIUM, _LARGE = range(4)


@dataclass(frozen=True)
class ClassScore:
    """How well one class that has `objects` labelled boxes was found."""

    objects: int
    ap: float
    ap50: float
    curve: Curve


@dataclass(frozen=True)
class Scores:
    """COCO's six figures under MMDetection's names, and the classes that have boxes, by label."""

    summary: dict[str, float]
    classes: dict[int, ClassScore]


def score(
    results: Sequence[ImageResult],
    num_classes: int,
    ious: Sequence[float] = COCO_IOUS,
    max_detections: int = 1000,
) -> Scores:
    """Score `results`, counting up to `max_detections` of each class in each image."""
    levels = np.unique([*ious, MATCH_IOU, 0.75])
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCOeval(*_as_coco(results, num_classes), iouType='bbox')
        coco.params.iouThrs, coco.params.maxDets = levels, [max_detections]
        coco.evaluate()
        coco.accumulate()
    precision = coco.eval['precision'][..., 0]  # (IoU, recall, class, size)
    averaged = precision[np.isin(levels, ious)]
    at_50, at_75 = (int(np.searchsorted(levels, iou)) for iou in (MATCH_IOU, 0.75))
    summary = {
        'mAP': _mean(averaged[..., _ALL]),
        'mAP_50': _mean(precision[at_50, ..., _ALL]),
        'mAP_75': _mean(precision[at_75, ..., _ALL]),
        'mAP_s': _mean(averaged[..., _SMALL]),
        'mAP_m': _mean(averaged[..., _MEDIUM]),
        'mAP_l': _mean(averaged[..., _LARGE]),
    }
    classes = {}
    for label in range(num_classes):
        start = label * len(coco.params.areaRng) * len(results)
        images = [each for each in coco.evalImgs[start : start + len(results)] if each]
        objects = sum(int((each['gtIgnore'] == 0).sum()) for each in images)
        if objects:
            classes[label] = ClassScore(
                objects=objects,
                ap=_mean(averaged[:, :, label, _ALL]),
                ap50=_mean(precision[at_50, :, label, _ALL]),
                curve=_curve(images, at_50, objects),
            )
    return Scores(summary, classes)


def _mean(precision: np.ndarray) -> float:
    defined = precision[precision > _UNDEFINED]
    return float(defined.mean()) if defined.size else _UNDEFINED


def _curve(images: list[dict[str, Any]], level: int, objects: int) -> Curve:
    scores = np.concatenate([each['dtScores'] for each in images])
    correct = np.concatenate([each['dtMatches'][level] > 0 for each in images])
    counted = np.concatenate([each['dtIgnore'][level] == 0 for each in images])
    return Curve.from_matches(scores[counted], correct[counted], objects)


def _as_coco(results: Sequence[ImageResult], num_classes: int) -> tuple[COCO, COCO]:
    labelled, found = [], []
    for image, result in enumerate(results):
        truth = result.truth
        # pycocotools ignores only crowds, and boxes whose area is out of range. A difficult box is
        # given such an area: as a crowd, it would also excuse every small mistake inside it.
        areas = np.where(truth.ignored, -1.0, truth.areas)
        for box, label, crowd, area in zip(
            to_xywh(truth.boxes).tolist(), truth.labels.tolist(), truth.crowd.tolist(), areas
        ):
            labelled.append(
                dict(image_id=image, category_id=label, bbox=box, area=area, iscrowd=int(crowd))
            )
        for box, label, value in zip(
            to_xywh(result.boxes).tolist(), result.labels.tolist(), result.scores.tolist()
        ):
            found.append(
                dict(image_id=image, category_id=label, bbox=box, area=box[2] * box[3], score=value)
            )
    return _index(labelled, len(results), num_classes), _index(found, len(results), num_classes)


def _index(boxes: list[dict[str, Any]], num_images: int, num_classes: int) -> COCO:
    for number, box in enumerate(boxes, start=1):  # pycocotools reads id 0 as "no match".
        box['id'] = number
    coco = COCO()
    dataset: Any = dict(
        images=[dict(id=image) for image in range(num_images)],
        categories=[dict(id=label) for label in range(num_classes)],
        annotations=boxes,
    )
    coco.dataset = dataset
    coco.createIndex()
    return coco
