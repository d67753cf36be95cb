"""One image's labelled boxes and detections, as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from retina_plugin.errors import UserError
from retina_plugin.runtime.boxes import Boxes, as_array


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
    """

    image_id: int | str
    truth: Truth
    unlabelled: tuple[int, ...] = ()
    path: str = ''
    size: tuple[int, int] | None = None


def result_of(sample: Mapping[str, Any], *, needs_truth: bool = True) -> ImageResult:
    """Read a `DetDataSample.to_dict()`.

    Raises:
        UserError: It carries no annotations, and `needs_truth` is set.
    """
    found, shape = Boxes.of_instances(sample['pred_instances']), sample.get('ori_shape')
    # pycocotools would match a NaN box to anything. An empty box matches nothing.
    boxes = np.where(np.isfinite(found.boxes).all(axis=1, keepdims=True), found.boxes, 0)
    return ImageResult(
        boxes.astype(np.float64),
        found.scores.astype(np.float64),
        found.labels,
        capped=bool(sample.get('capped')),
        image_id=sample.get('img_id', 0),
        truth=_truth(_instances(sample) if needs_truth else []),
        unlabelled=tuple(sample.get('unlabelled_classes', ())),
        path=str(sample.get('img_path') or ''),
        size=(int(shape[1]), int(shape[0])) if shape else None,
    )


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
    boxes = np.array([each['bbox'] for each in instances], dtype=np.float64).reshape(-1, 4)
    ignored = np.array([each.get('ignore_flag', 0) for each in instances], dtype=bool)
    # Stock data sets keep no iscrowd, and stock scoring takes whatever is ignored for a crowd.
    crowd = np.array([each.get('iscrowd', flag) for each, flag in zip(instances, ignored)], bool)
    stated = np.array([each.get('area') or 0 for each in instances], dtype=np.float64)
    return Truth(
        boxes=boxes,
        labels=np.array([each['bbox_label'] for each in instances], dtype=np.int64),
        ignored=ignored | crowd,
        crowd=crowd,
        areas=np.where(stated > 0, stated, areas_of(boxes)),
    )


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """(N, 4) corners to COCO's corner and size."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def areas_of(boxes: np.ndarray) -> np.ndarray:
    """(N, 4) corners to (N,) areas."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
