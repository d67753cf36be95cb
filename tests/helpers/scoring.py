"""Samples for the metric, and pycocotools' scores of them."""

import contextlib
import io

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from retina_plugin.evaluation.metric import RetinaMetric

A, B, C = [0, 0, 40, 40], [100, 0, 140, 40], [200, 0, 240, 40]


def sample(labelled, found, image=0, dtype=torch.float32):
    """`labelled` holds (box, label, extra keys...) and `found` holds (box, label, score)."""
    return dict(
        img_id=image,
        ori_shape=(400, 400),
        instances=[
            dict(bbox=box, bbox_label=label, ignore_flag=0) | dict(*extra)
            for box, label, *extra in labelled
        ],
        pred_instances=dict(
            bboxes=torch.tensor([each[0] for each in found], dtype=dtype).reshape(-1, 4),
            labels=torch.tensor([each[1] for each in found], dtype=torch.long),
            scores=torch.tensor([each[2] for each in found], dtype=dtype),
        ),
    )


def evaluate(samples, classes=('cat', 'dog'), kind=RetinaMetric, meta=(), **options):
    metric = kind(**options)
    metric.dataset_meta = dict(meta, classes=classes)
    metric.process({}, samples)
    return {key.removeprefix('coco/'): v for key, v in metric.evaluate(len(samples)).items()}


def evaluation(samples, classes=('cat', 'dog'), thresholds=()):
    metric = RetinaMetric()
    metric.dataset_meta, metric.stored_thresholds = dict(classes=classes), dict(thresholds)
    metric.process({}, samples)
    metric.evaluate(len(samples))
    return metric.evaluation


def pycocotools_eval(results, num_classes, ious=None, max_detections=10**6):
    """An accumulated `COCOeval`. A difficult box gets an area that is in no range."""
    labelled, found = [], []
    for result in results:
        image, truth = result.image_id, result.truth
        areas = np.where(truth.ignored & ~truth.crowd, -1, truth.areas)
        for box, label, crowd, area in zip(truth.boxes, truth.labels, truth.crowd, areas):
            labelled.append(_entry(image, box, label) | dict(area=area, iscrowd=int(crowd)))
        for box, label, score in zip(result.boxes, result.labels, result.scores):
            found.append(_entry(image, box, label) | dict(score=score))
    with contextlib.redirect_stdout(io.StringIO()):
        sides = COCO(), COCO()
        for side, entries in zip(sides, (labelled, found)):
            side.dataset = dict(
                images=[dict(id=result.image_id) for result in results],
                categories=[dict(id=label) for label in range(num_classes)],
                annotations=[dict(each, id=number) for number, each in enumerate(entries, 1)],
            )
            side.createIndex()
        coco = COCOeval(*sides, iouType='bbox')
        coco.params.maxDets = [max_detections]
        if ious:
            coco.params.iouThrs = np.array(ious)
        coco.evaluate()
        coco.accumulate()
    return coco


def _entry(image, box, label):
    x1, y1, x2, y2 = box.tolist()
    width, height = x2 - x1, y2 - y1
    bbox = [x1, y1, width, height]
    return dict(image_id=image, category_id=int(label), bbox=bbox, area=width * height)
