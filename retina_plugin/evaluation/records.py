"""One image's labelled boxes and detections, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.evaluation.instances import as_array, boxes_of
from retina_plugin.runtime.boxes import Boxes
from retina_plugin.runtime.merging import areas


@dataclass(frozen=True)
class Truth:
    """Labelled boxes, (N, 4) xyxy in the original image's pixels. The other arrays are (N,)."""

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray  # Finding it earns nothing and missing it costs nothing.
    crowd: np.ndarray  # Ignored, and so is every detection that lies inside it.
    areas: np.ndarray  # Decides small, medium or large.


@dataclass(frozen=True, eq=False)
class ImageResult(Boxes):
    """The boxes that were found in an image, and what was labelled in it.

    Attributes:
        unlabelled: The classes that its data set doesn't label, which are not scored on it.
        size: The width and height that the boxes refer to.
        uncapped: All that `predict` may draw, if the cap that AP goes by left some of that out.
    """

    image_id: int | str
    truth: Truth
    unlabelled: tuple[int, ...] = ()
    path: str = ''
    size: tuple[int, int] | None = None
    uncapped: Boxes | None = None

    def without_cap(self) -> 'ImageResult':
        """This, with the `uncapped` boxes if there are any."""
        if self.uncapped is None:
            return self
        return replace(self, **vars(_for_scoring(self.uncapped)), uncapped=None)


def result_of(sample: Mapping[str, Any], *, needs_truth: bool = True) -> ImageResult:
    """Read a `DetDataSample.to_dict()`.

    Raises:
        UserError: It carries no annotations, and `needs_truth` is set.
    """
    found = _for_scoring(boxes_of(sample['pred_instances']))
    shape = sample.get('ori_shape')
    return ImageResult(
        found.boxes,
        found.scores,
        found.labels,
        capped=bool(sample.get('capped')),
        image_id=sample.get('img_id', 0),
        truth=_truth(_instances(sample) if needs_truth else []),
        unlabelled=tuple(sample.get('unlabelled_classes', ())),
        path=str(sample.get('img_path') or ''),
        size=(int(shape[1]), int(shape[0])) if shape else None,
    )


def _for_scoring(found: Boxes) -> Boxes:
    # pycocotools would match a NaN box to anything. An empty box matches nothing.
    boxes = np.where(np.isfinite(found.boxes).all(axis=1, keepdims=True), found.boxes, 0)
    return replace(found, boxes=boxes.astype(np.float64), scores=found.scores.astype(np.float64))


def _instances(sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    if 'instances' in sample:
        return sample['instances']
    if 'bboxes' not in sample.get('gt_instances', {}):
        raise UserError(
            'RetinaMetric was given images without their annotations. Use RetinaDataset, or add '
            "'instances' to the meta_keys of the test pipeline's PackDetInputs."
        )
    return [
        dict(bbox=box, bbox_label=label, ignore_flag=ignored)
        for key, ignored in (('gt_instances', False), ('ignored_instances', True))
        if 'bboxes' in sample.get(key, {})
        for box, label in zip(as_array(sample[key]['bboxes']), as_array(sample[key]['labels']))
    ]


def _truth(instances: list[dict[str, Any]]) -> Truth:
    boxes = np.array([box['bbox'] for box in instances], dtype=np.float64).reshape(-1, 4)
    ignored = np.array([box.get('ignore_flag', 0) for box in instances], dtype=bool)
    # Stock data sets keep no iscrowd, and stock scoring takes whatever is ignored for a crowd.
    crowd = np.array([box.get('iscrowd', flag) for box, flag in zip(instances, ignored)], bool)
    stated = np.array([box.get('area') or 0 for box in instances], dtype=np.float64)
    return Truth(
        boxes=boxes,
        labels=np.array([box['bbox_label'] for box in instances], dtype=np.int64),
        ignored=ignored | crowd,
        crowd=crowd,
        areas=np.where(stated > 0, stated, areas(boxes)),
    )
