"""Scoring an exported file on a data set."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import DATASETS
from mmengine import ConfigDict
from mmengine.registry import DefaultScope

from retina_plugin.config.lookup import inner_datasets
from retina_plugin.data.progress import progress
from retina_plugin.evaluation import RetinaMetric
from retina_plugin.evaluation.outcome import Evaluation
from retina_plugin.predict.detector import Detector
from retina_plugin.predict.onnx_network import OnnxNetwork
from retina_plugin.predict.torch_network import PathLike

_META_KEYS = ('img_id', 'img_path', 'ori_shape', 'instances', 'unlabelled_classes')


def evaluate_onnx(
    path: PathLike, dataset_cfg: Mapping[str, Any], work_dir: PathLike, **options: Any
) -> tuple[dict[str, float], Evaluation]:
    """RetinaMetric's figures and typed result for an ONNX file, with its report in `work_dir`.

    Args:
        options: For `Detector`, such as `device` and `tile`.

    Raises:
        UserError: The file or the data can't be read, or their classes differ.
    """
    dataset = build_dataset(dataset_cfg, OnnxNetwork(path, 'cpu').settings.classes)
    return score_dataset(path, dataset, os.fspath(work_dir), **options)


def score_onnx(
    path: PathLike, dataset_cfg: Mapping[str, Any], work_dir: PathLike
) -> dict[str, float]:
    """Only the figures of `evaluate_onnx`."""
    return evaluate_onnx(path, dataset_cfg, work_dir)[0]


def build_dataset(dataset_cfg: Mapping[str, Any], classes: Sequence[str]) -> Any:
    """The data set, labelled with `classes`. It only loads: resizing follows the file's rule."""
    config = ConfigDict(ConfigDict(dataset_cfg).to_dict())
    pipeline = [dict(type='LoadImageFromFile'), dict(type='PackDetInputs', meta_keys=_META_KEYS)]
    for each in inner_datasets(config):
        each.update(metainfo=dict(classes=tuple(classes)), pipeline=pipeline, test_mode=True)
    with DefaultScope.overwrite_default_scope('mmdet'):
        return DATASETS.build(config)


def score_dataset(
    path: PathLike, dataset: Any, report_dir: str | None = None, **options: Any
) -> tuple[dict[str, float], Evaluation]:
    """Score the file on what `build_dataset` gave."""
    detector = Detector(path, threshold='all', batch_size=1, **options)
    metric = RetinaMetric(report_dir=report_dir)
    metric.dataset_meta, metric.stored_thresholds = dataset.metainfo, detector.sure
    for index in progress('Scoring', range(len(dataset))):
        item = dataset[index]
        image = torch.flip(item['inputs'], [0]).permute(1, 2, 0).numpy()  # BGR planes to RGB.
        (found,) = detector.stream([image])
        predicted = dict(bboxes=found.boxes, scores=found.scores, labels=found.labels)
        metric.process(None, [item['data_samples'].to_dict() | dict(pred_instances=predicted)])
    figures = metric.evaluate(len(dataset))
    assert metric.evaluation is not None
    return figures, metric.evaluation
