"""Scoring an exported file on a data set."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from mmdet.registry import DATASETS
from mmengine.registry import DefaultScope

from retina_plugin.data.progress import progress
from retina_plugin.evaluation import RetinaMetric
from retina_plugin.predict.detector import Detector

_META_KEYS = ('img_id', 'img_path', 'instances')


def score_onnx(
    path: str | os.PathLike[str], dataset_cfg: Mapping[str, Any], work_dir: str | os.PathLike[str]
) -> dict[str, float]:
    """RetinaMetric's figures for an ONNX file, with its report drawn in `work_dir`.

    Raises:
        UserError: The file or the data can't be read, or their classes differ.
    """
    detector = Detector(path, threshold='all', batch_size=1)
    config = dict(
        dataset_cfg,
        metainfo=dict(classes=tuple(detector.classes)),
        # The data set only loads each image. Resizing follows the file's own rule.
        pipeline=[dict(type='LoadImageFromFile'), dict(type='PackDetInputs', meta_keys=_META_KEYS)],
        test_mode=True,
    )
    with DefaultScope.overwrite_default_scope('mmdet'):
        dataset = DATASETS.build(config)
    metric = RetinaMetric(report_dir=os.fspath(work_dir))
    metric.dataset_meta = dataset.metainfo
    for index in progress('Scoring', range(len(dataset))):
        item = dataset[index]
        image = torch.flip(item['inputs'], [0]).permute(1, 2, 0).numpy()  # BGR planes to RGB.
        (found,) = detector.stream([image])
        predicted = dict(bboxes=found.boxes, scores=found.scores, labels=found.labels)
        metric.process(None, [item['data_samples'].to_dict() | dict(pred_instances=predicted)])
    return metric.evaluate(len(dataset))
