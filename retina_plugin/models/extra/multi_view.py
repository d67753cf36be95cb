"""A RetinaNet that predicts from several views of each image."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, SampleList
from mmdet.structures.bbox import bbox_flip, get_box_tensor
from mmengine import ConfigDict
from mmengine.model import stack_batch
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.extra.fusing import ViewBoxes, fuse
from retina_plugin.models.fast.detector import ChannelsLastRetinaNet
from retina_plugin.models.fast.fallback import record_methods

_MIN_ZOOM = 0.25
_MAX_ZOOM = 4
_COARSEST_STRIDE = 32  # The backbone's largest stride. Zoomed images are padded to a multiple.
_SAME_OBJECT_IOU = 0.6  # Two boxes of a class that overlap by more are one object.
# Each view is read with these settings, so that the user's `test_cfg` can't change a joined score.
_VIEW_TEST_CFG = dict(
    score_thr=0.03,
    nms_pre=100_000,
    min_bbox_size=0,
    nms=dict(type='nms', iou_threshold=_SAME_OBJECT_IOU),
    max_per_img=10_000,
)


class View(NamedTuple):
    """How an image is shown: its size relative to the original's, and whether it is flipped."""

    zoom: float
    mirrored: bool


@MODELS.register_module()
@record_methods
class MultiViewRetinaNet(ChannelsLastRetinaNet):
    """Reads each image as it is and in other views, and averages what they find.

    Unlike `--tta`, this is part of the model. So validation chooses thresholds for the joined
    scores, and `predict` gives the boxes that were scored. Training and the weights are as usual.
    The joined boxes are the candidates to which `test_cfg` is applied.

    Args:
        zooms: The sizes of the other views that are not mirrored, relative to the image's.
        mirrored_zooms: The relative sizes of the views that are flipped left to right.

    Raises:
        UserError: A zoom is out of range, or `score_thr` is 'prior' while `prior_prob` is 'data'.
            With any other prior, the head has turned that threshold into a number already.
    """

    def __init__(
        self,
        *args: Any,
        zooms: Sequence[float] = (),
        mirrored_zooms: Sequence[float] = (0.8, 1.25),
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        for given in (zooms, mirrored_zooms):
            is_valid = isinstance(given, list | tuple) and all(_is_zoom(zoom) for zoom in given)
            if not is_valid:
                raise UserError(
                    f'zooms and mirrored_zooms must be lists of numbers from {_MIN_ZOOM} to '
                    f'{_MAX_ZOOM}, not {given!r}.'
                )
        test_cfg = self.bbox_head.test_cfg or {}
        if isinstance(test_cfg.get('score_thr'), str):
            raise UserError('MultiViewRetinaNet needs a number as test_cfg.score_thr.')
        self.views = [View(zoom, mirrored=False) for zoom in zooms]
        self.views += [View(zoom, mirrored=True) for zoom in mirrored_zooms]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """The samples, with the joined detections as their `pred_instances`."""
        head = self.bbox_head
        test_cfg = head.test_cfg
        head.test_cfg = ConfigDict(test_cfg, **_VIEW_TEST_CFG)
        try:
            detections_by_view = [
                self._detect(batch_inputs, batch_data_samples, view) for view in self.views
            ]
            # The original view comes last, for hooks that keep the features of the latest pass.
            samples = super().predict(batch_inputs, batch_data_samples, rescale=False)
        finally:
            head.test_cfg = test_cfg

        for index, sample in enumerate(samples):
            detections = [_detections(sample)]
            detections += [view_detections[index] for view_detections in detections_by_view]
            boxes, scores, labels = fuse(detections, _SAME_OBJECT_IOU)
            joined = InstanceData(bboxes=boxes, scores=scores, labels=labels)
            candidates = joined[scores > test_cfg.get('score_thr', 0)]
            sample.pred_instances = head._bbox_post_process(
                candidates, test_cfg, rescale=rescale, with_nms=True, img_meta=sample.metainfo
            )
        return samples

    def _detect(self, images: Tensor, samples: SampleList, view: View) -> list[ViewBoxes]:
        """Each image's detections in one view, in the pixels of `images`."""
        view_images = [
            _view_of(image, sample.img_shape[:2], view) for image, sample in zip(images, samples)
        ]
        divisor = getattr(self.data_preprocessor, 'pad_size_divisor', 1)
        pad_value = getattr(self.data_preprocessor, 'pad_value', 0)
        batch = stack_batch(view_images, math.lcm(divisor, _COARSEST_STRIDE), pad_value)
        view_samples = [
            _sample_for(view_image, batch, sample)
            for view_image, sample in zip(view_images, samples)
        ]

        results = super().predict(batch, view_samples, rescale=True)
        by_image = []
        for sample, result in zip(samples, results):
            boxes, scores, labels = _detections(result)
            if view.mirrored:
                boxes = bbox_flip(boxes, sample.img_shape[:2])
            by_image.append(ViewBoxes(boxes, scores, labels))
        return by_image


def _view_of(padded_image: Tensor, shape: tuple[int, int], view: View) -> Tensor:
    """A (C, H, W) image without its padding, zoomed and perhaps mirrored."""
    height, width = shape
    image = padded_image[None, :, :height, :width]
    size = [max(round(side * view.zoom), 1) for side in shape]
    zoomed = F.interpolate(image, size, mode='bilinear')[0]
    return zoomed.flip(2) if view.mirrored else zoomed


def _sample_for(view_image: Tensor, batch: Tensor, original: DetDataSample) -> DetDataSample:
    """A sample with the view's shapes, and a `scale_factor` that undoes its zoom."""
    height, width = original.img_shape[:2]
    view_height, view_width = view_image.shape[1:]
    batch_shape = tuple(batch.shape[2:])
    changed = dict(
        img_shape=(view_height, view_width),
        scale_factor=(view_width / width, view_height / height),
        pad_shape=batch_shape,
        batch_input_shape=batch_shape,
    )
    return DetDataSample(metainfo=original.metainfo | changed)


def _detections(sample: DetDataSample) -> ViewBoxes:
    instances = sample.pred_instances
    return ViewBoxes(get_box_tensor(instances.bboxes), instances.scores, instances.labels)


def _is_zoom(value: Any) -> bool:
    return isinstance(value, int | float) and _MIN_ZOOM <= value <= _MAX_ZOOM
