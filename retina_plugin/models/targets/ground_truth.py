"""A batch's labels as padded tensors. The number of operations does not grow with the batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.checks.tensors import require
from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.boxes import PaddedBoxes
from retina_plugin.ops.fast.constants import constant


class GroundTruth(NamedTuple):
    """B images, each padded to M boxes with empty ones."""

    boxes: PaddedBoxes
    labels: Tensor  # (B, M)
    scores: Tensor | None  # (B, M), where the data gives scores.
    regions: PaddedBoxes  # Ignore regions, such as crowds.
    off_image: Tensor  # (B, N) bool: the anchors on an image's padding, or over its border.
    labelled: Tensor | None  # (B, classes) bool. None if every image labels every class.


def collate_ground_truth(
    head: Head,
    grid: Grid,
    instances: Sequence[InstanceData],
    metas: Sequence[dict],
    ignored: Sequence[InstanceData | None],
) -> GroundTruth:
    """Pad and stack the images' labels. Raises a UserError for a label or score out of range."""
    like = grid.anchors.boxes  # New tensors take its device and dtype.
    boxes = _padded_boxes(instances, like)
    most_boxes = boxes.boxes.shape[1]

    image_labels = [image.labels for image in instances]
    labels = _stack_padded(image_labels, most_boxes, like=image_labels[0]).long()
    last_label = head.num_classes - 1
    is_in_range = labels.clamp(0, last_label) == labels
    require(
        is_in_range,
        f'A label is outside 0 to {last_label}. Set num_classes to the number in the data.',
    )

    scores = None
    if any('scores' in image for image in instances):
        one = constant((1.0,), like)
        image_scores = []
        for image in instances:
            all_ones = one.expand(len(image.labels))  # For an image whose boxes have no scores.
            image_scores.append(image.get('scores', all_ones))
        scores = _stack_padded(image_scores, most_boxes, like).float()
        require(scores.clamp(0, 1) == scores, "A box's score is outside [0, 1].")

    border = head.train_cfg.get('allowed_border', -1)
    off_image = [
        head.anchor_cache.off_image_mask(grid, meta, head.padding, border) for meta in metas
    ]
    return GroundTruth(
        boxes=boxes,
        labels=labels,
        scores=scores,
        regions=_padded_boxes(ignored, like),
        off_image=torch.stack(off_image),
        labelled=_labelled_classes(metas, head.num_classes, like),
    )


def _padded_boxes(images: Sequence[InstanceData | None], like: Tensor) -> PaddedBoxes:
    image_boxes = []
    for image in images:
        boxes = like[:0]  # No boxes.
        if image is not None and 'bboxes' in image:
            boxes = get_box_tensor(image.bboxes)
        image_boxes.append(boxes.reshape(-1, 4))  # An empty tensor may have any shape.
    lengths = [len(boxes) for boxes in image_boxes]
    padded = _stack_padded(image_boxes, max(lengths), like)  # (B, M, 4)
    return PaddedBoxes(padded.float(), lengths)


def _stack_padded(rows: Sequence[Tensor], length: int, like: Tensor) -> Tensor:
    """(rows, length, ...), with zeros after each row. `pad_sequence` would copy row by row."""
    padded_shape = (length, *rows[0].shape[1:])
    zeros = like.new_zeros(padded_shape)
    pieces = []
    for row in rows:
        pieces += [row, zeros[len(row) :]]
    return torch.cat(pieces).view(len(rows), *padded_shape)


def _labelled_classes(metas: Sequence[dict], classes: int, like: Tensor) -> Tensor | None:
    unlabelled_by_image = [set(meta.get('unlabelled_classes', ())) for meta in metas]
    if not any(unlabelled_by_image):
        return None
    rows = []
    for unlabelled in unlabelled_by_image:
        is_labelled = tuple(float(label not in unlabelled) for label in range(classes))
        rows.append(constant(is_labelled, like))
    return torch.stack(rows).bool()
