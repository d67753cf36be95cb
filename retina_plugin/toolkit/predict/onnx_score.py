"""Scoring an exported file on a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import DATASETS
from mmengine import ConfigDict
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope

from retina_plugin.config.lookup import inner_datasets
from retina_plugin.evaluation.budget import Room, room_in
from retina_plugin.evaluation.instances import as_instances
from retina_plugin.evaluation.metric import retina_metrics
from retina_plugin.progress import progress
from retina_plugin.runtime.cap import COCO_CAP, MAX_DETECTIONS
from retina_plugin.runtime.images.raster import open_raster
from retina_plugin.toolkit.export.decode_graph import TOP_K
from retina_plugin.toolkit.predict.detector import Detector

LOADING = [dict(type='LoadImageFromFile')]


def build_dataset(dataset_cfg: Mapping[str, Any], classes: Sequence[str]) -> Any:
    """The data set, labelled with `classes`. It only lists: the detector reads the images."""
    config = ConfigDict(ConfigDict(dataset_cfg).to_dict())
    for inner in inner_datasets(config):
        inner.update(metainfo=dict(classes=tuple(classes)), test_mode=True)
        inner['pipeline'] = inner.get('pipeline', [])[:1]
    with DefaultScope.overwrite_default_scope('mmdet'):
        return DATASETS.build(config)


def score_dataset(
    detector: Detector, dataset: Any, evaluator: Evaluator, cap: int | None = None
) -> dict[str, Any]:
    """The evaluator's figures, for a detector whose threshold is 'all'.

    Args:
        cap: The most boxes for an image or a tile. By default, what suits the data.
    """
    evaluator.dataset_meta = dict(dataset.metainfo, reading=detector.input.given())
    metrics = retina_metrics(evaluator)
    for metric in metrics:
        metric.stored_thresholds = detector.sure
        metric.nms = detector.nms
    room = room_in(dataset) if metrics and not cap else Room(cap or COCO_CAP, is_needed=True)
    detector.rules = replace(detector.rules, view_cap=min(room.boxes, detector.max_detections))
    is_chosen = detector.max_detections not in (TOP_K, MAX_DETECTIONS)  # When it was exported.
    scored_cap = None if room.is_needed or is_chosen else COCO_CAP
    for index in progress('Scoring', range(len(dataset))):
        info = dataset.get_data_info(index)
        size = info['width'], info['height']
        region = info.get('region', (0, 0, *size))
        raster = open_raster(info['img_path'], detector.input, size).within(region)
        kept, _ = next(detector.detect([raster]))
        found = kept.moved(*region[:2])
        sample = dict(info, ori_shape=size[::-1], capped=found.capped, **_packed(info))
        scored = found.select(slice(scored_cap))
        evaluator.process([dict(sample, pred_instances=as_instances(scored).to_dict())])
        for metric in metrics:
            metric.add_uncapped([found if len(scored) < len(found) else None])
    return evaluator.evaluate(len(dataset))


def _packed(info: Mapping[str, Any]) -> dict[str, Any]:
    """An image's labels as `PackDetInputs` gives them, which is how stock metrics take them."""
    packed = {}
    for key, ignored in (('gt_instances', False), ('ignored_instances', True)):
        some = [box for box in info.get('instances', ()) if bool(box.get('ignore_flag')) == ignored]
        packed[key] = dict(
            bboxes=torch.tensor([box['bbox'] for box in some], dtype=torch.float32).reshape(-1, 4),
            labels=torch.tensor([box['bbox_label'] for box in some], dtype=torch.long),
        )
    return packed
