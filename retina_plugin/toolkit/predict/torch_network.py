"""A checkpoint, run by PyTorch, as a `Network`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmcv.ops import MaskedConv2d, batched_nms
from mmdet import models
from mmdet.datasets.transforms import RandomCenterCropPad
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample
from mmengine import ConfigDict

from retina_plugin.compat.device import choose_device
from retina_plugin.config.lookup import type_name
from retina_plugin.errors import UserError
from retina_plugin.evaluation.capping import can_grow
from retina_plugin.evaluation.instances import as_instances, boxes_of
from retina_plugin.evaluation.nms import bounded
from retina_plugin.evaluation.proposals import more_proposals
from retina_plugin.files import StrPath
from retina_plugin.modelfile.file import ModelFile, load_model
from retina_plugin.models.fast.fallback import foreign_methods
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.cap import MAX_DETECTIONS
from retina_plugin.runtime.decoding import Decoding
from retina_plugin.runtime.settings import Settings

_PREDICTING = 'predict', 'predict_by_feat', '_predict_by_feat_single', '_bbox_post_process'


class TorchNetwork:
    """Any detector's own prediction code, stopped before NMS where that is its last step.

    Others, such as two-stage detectors, are given the NMS to run. Masks are left out.

    Raises:
        UserError: The file can't be opened, its model gives no boxes, or the device is not there.
    """

    is_exported = False

    def __init__(
        self, checkpoint: StrPath, config: StrPath | None = None, device: str | None = None
    ) -> None:
        file = load_model(checkpoint, config)
        self.model: Any = file.build()
        self._head: Any = getattr(self.model, 'roi_head', getattr(self.model, 'bbox_head', None))
        if self._head is None:
            raise UserError(
                f'{checkpoint} holds a {type(self.model).__name__}, which gives no boxes. Use '
                "MMDetection's DetInferencer."
            )
        self._test_cfg = dict(self._head.test_cfg or {})
        self._stops = stops_before_nms(self.model)
        self._is_masked = any(isinstance(part, MaskedConv2d) for part in self.model.modules())
        file, self._centre = _without_centring(file, self._head)
        own = self._test_cfg
        if not self._stops:  # It may have no limits, and it drops small boxes itself.
            own = dict(nms_pre=MAX_DETECTIONS, max_per_img=MAX_DETECTIONS) | own
            own['min_bbox_size'] = -math.inf
        decoding = Decoding.from_test_cfg(own)
        self.settings = Settings(
            classes=['object'] if _proposes(self.model, file) else list(file.classes),
            thresholds=dict(file.thresholds),
            seen=file.seen,
            input=file.input,
            decoding=decoding,
            has_nms=not self._stops and decoding.iou is not None,
        )
        self.can_grow = bool(self._test_cfg) and can_grow(self._head)  # Past a usual cap.
        self.model.to(choose_device(device and str(device)))

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray], decoding: Decoding) -> list[Boxes]:
        if self._is_masked and len(images) > 1:  # mmcv's masked convolution takes one image.
            return [self([image], decoding)[0] for image in images]
        self._head.test_cfg = ConfigDict(self._test_cfg | self._changes(decoding))
        inputs, samples = zip(*map(self._packed, images))
        raised = decoding.max_detections > self.settings.decoding.max_detections
        with more_proposals(self.model, decoding.max_detections if raised else None):
            outputs = self.model.test_step(dict(inputs=list(inputs), data_samples=list(samples)))
        results = [boxes_of(sample.pred_instances) for sample in outputs]
        return results if self._stops else [found.best_first() for found in results]

    def suppress(self, candidates: Boxes, decoding: Decoding) -> Boxes:
        """By MMDetection's own call, so that near-ties fall as they do when it tests."""
        given = as_instances(candidates)
        nms = bounded(decoding.nms, decoding.max_detections) if decoding.nms else None
        scored, kept = batched_nms(given.bboxes, given.scores, given.labels, nms)
        return replace(candidates.select(kept.numpy()), scores=scored[:, -1].numpy())

    def _changes(self, decoding: Decoding) -> dict[str, Any]:
        """What `decoding` asks of the head's `test_cfg`."""
        changes: dict[str, Any] = dict(score_thr=decoding.min_score)
        if self._stops:
            changes.update(nms_pre=decoding.per_level, min_bbox_size=-1, nms=None, max_per_img=None)
        elif self.settings.has_nms:
            # A lower cap is applied later, to the boxes that reach their thresholds.
            cap = max(decoding.max_detections, self.settings.decoding.max_detections)
            nms = bounded(decoding.nms, cap)
            changes.update(nms_pre=decoding.per_level, nms=nms, max_per_img=cap)
        return changes

    def _packed(self, image: np.ndarray) -> tuple[torch.Tensor, DetDataSample]:
        size = image.shape[:2]
        # MMDetection's loader gives BGR, which is what the model's preprocessor expects.
        meta: Any = dict(img=image[..., ::-1], img_shape=size, ori_shape=size)
        if self._centre:
            meta = self._centre({**meta, 'img': meta['img'].astype(np.float32)})
        pixels = torch.from_numpy(meta.pop('img').transpose(2, 0, 1).copy())
        return pixels, DetDataSample(metainfo=dict(meta, scale_factor=(1.0, 1.0)))


def stops_before_nms(model: Any) -> bool:
    """Whether this is a one-stage detector that ends as MMDetection's dense heads usually do.

    A user's own way of predicting may read the boxes that NMS leaves, or run NMS itself.
    """
    head: Any = type(model.bbox_head) if isinstance(model, models.SingleStageDetector) else object
    return (
        issubclass(head, BaseDenseHead)
        and not any(foreign_methods(model, 'predict'))
        and not any(foreign_methods(model.bbox_head, *_PREDICTING))
        and head._bbox_post_process is BaseDenseHead._bbox_post_process
        and (
            head.predict_by_feat is BaseDenseHead.predict_by_feat
            or issubclass(head, models.RetinaHead)
        )
    )


def _proposes(model: Any, file: ModelFile) -> bool:
    """An RPN learns the boxes of every class as one."""
    return isinstance(model, models.RPN) and len(file.classes) > 1


def _without_centring(file: ModelFile, head: Any) -> tuple[ModelFile, RandomCenterCropPad | None]:
    """CornerNet and CenterNet pad on all four sides, and their heads move the boxes back."""
    steps = list(file.config['test_pipeline'])
    sizing = [step for step in steps if type_name(step) not in ('LoadAnnotations', 'PackDetInputs')]
    is_centred = sizing and type_name(sizing[-1]) == 'RandomCenterCropPad'
    if not is_centred or not isinstance(head, models.CornerHead | models.CenterNetHead):
        return file, None
    steps.remove(sizing[-1])
    centre = RandomCenterCropPad(**{key: v for key, v in sizing[-1].items() if key != 'type'})
    return replace(file, config={**file.config, 'test_pipeline': steps}), centre
