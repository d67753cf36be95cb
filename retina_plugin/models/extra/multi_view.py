"""A RetinaNet that predicts from several views of each image."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, SampleList
from mmdet.structures.bbox import bbox_flip, get_box_tensor
from mmengine import ConfigDict
from mmengine.model import stack_batch
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.errors import UserError
from retina_plugin.models.extra.fusing import Found, fuse
from retina_plugin.models.fast.detector import ChannelsLastRetinaNet
from retina_plugin.models.fast.fallback import remembered

_LEAST_ZOOM, _MOST_ZOOM = 0.25, 4
_COARSEST_STRIDE = 32  # The backbone's. A pipeline's own padding does not survive a zoom.
_SAME_OBJECT = 0.6  # The IoU over which two boxes of a class are one object.
# In place of `test_cfg`, so that no threshold, NMS or cap of the user's changes a joined score.
_EACH_VIEW = dict(
    score_thr=0.03,
    nms_pre=100_000,
    min_bbox_size=0,
    nms=dict(type='nms', iou_threshold=_SAME_OBJECT),
    max_per_img=10_000,
)


@MODELS.register_module()
@remembered
class MultiViewRetinaNet(ChannelsLastRetinaNet):
    """Reads each image as it is and in other views, and averages what they find.

    Unlike `--tta`, this is part of the model. So validation chooses thresholds for the joined
    scores, and `predict` gives the boxes that were scored. Training and the weights are as usual.
    The joined boxes are the candidates to which `test_cfg` is applied.

    Args:
        zooms: The sizes of the other views that are not mirrored, relative to the image's.
        mirrored_zooms: Those of the views that are flipped left to right.

    Raises:
        UserError: A zoom is out of range, or `score_thr` is 'prior'.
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
            if not isinstance(given, list | tuple) or not all(map(_is_zoom, given)):
                raise UserError(
                    f'zooms and mirrored_zooms must be lists of numbers from {_LEAST_ZOOM} to '
                    f'{_MOST_ZOOM}, not {given!r}.'
                )
        if isinstance((self.bbox_head.test_cfg or {}).get('score_thr'), str):
            raise UserError('MultiViewRetinaNet needs a number as test_cfg.score_thr.')
        self.views = [(zoom, False) for zoom in zooms] + [(zoom, True) for zoom in mirrored_zooms]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        """The samples, with the joined detections as their `pred_instances`."""
        head, cfg = self.bbox_head, self.bbox_head.test_cfg
        head.test_cfg = ConfigDict(cfg, **_EACH_VIEW)
        try:
            views = [self._found_in(batch_inputs, batch_data_samples, *each) for each in self.views]
            # Last, so that a hook which keeps the features has those of the batch as it was given.
            samples = super().predict(batch_inputs, batch_data_samples, rescale=False)
        finally:
            head.test_cfg = cfg
        for sample, *others in zip(samples, *views):
            boxes, scores, labels = fuse([_found(sample), *others], _SAME_OBJECT)
            joined = InstanceData(bboxes=boxes, scores=scores, labels=labels)
            sample.pred_instances = head._bbox_post_process(
                joined[scores > cfg.get('score_thr', 0)], cfg, rescale, True, sample.metainfo
            )
        return samples

    def _found_in(
        self, images: Tensor, samples: SampleList, zoom: float, mirrored: bool
    ) -> list[Found]:
        """Each image's detections in one view, in the pixels of `images`."""
        shapes = [sample.img_shape[:2] for sample in samples]
        sizes = [tuple(max(round(side * zoom), 1) for side in shape) for shape in shapes]
        views = [
            F.interpolate(image[None, :, :height, :width], size, mode='bilinear')[0]
            for image, (height, width), size in zip(images, shapes, sizes)
        ]
        batch = stack_batch(
            [view.flip(2) for view in views] if mirrored else views,
            math.lcm(getattr(self.data_preprocessor, 'pad_size_divisor', 1), _COARSEST_STRIDE),
            getattr(self.data_preprocessor, 'pad_value', 0),
        )
        padded = dict.fromkeys(('pad_shape', 'batch_input_shape'), tuple(batch.shape[2:]))
        seen = [DetDataSample(metainfo=sample.metainfo | padded) for sample in samples]
        for sample, (height, width), size in zip(seen, shapes, sizes):
            factors = size[1] / width, size[0] / height
            sample.set_metainfo(dict(img_shape=size, scale_factor=factors))
        return [
            (bbox_flip(boxes, shape) if mirrored else boxes, scores, labels)
            for shape, (boxes, scores, labels) in zip(
                shapes, map(_found, super().predict(batch, seen, rescale=True))
            )
        ]


def _found(sample: DetDataSample) -> Found:
    found = sample.pred_instances
    return get_box_tensor(found.bboxes), found.scores, found.labels


def _is_zoom(value: Any) -> bool:
    return isinstance(value, int | float) and _LEAST_ZOOM <= value <= _MOST_ZOOM
