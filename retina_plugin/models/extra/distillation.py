"""The losses by which a student learns from a teacher that is shown the same batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from retina_plugin.models.head import PriorRetinaHead
from retina_plugin.models.targets.box_coding import decode_boxes
from retina_plugin.ops.box_deltas import pair_areas
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.focal import Focal, focal_loss

Outputs = tuple[Sequence[Tensor], Sequence[Tensor]]  # A head's logits and deltas, by level.

# This loss is least where the student's score equals the teacher's.
_QUALITY_FOCAL = Focal(alpha=None, quality=True)
_BOX_WEIGHT = 2.0
_SAME_ANCHOR_IOU = 0.6  # Two anchors that overlap less than this are matched to different objects.


def renormalise_for_teacher(
    teacher_preprocessor: Any, student_preprocessor: Any, images: Tensor
) -> Tensor:
    """The batch that the student's preprocessor made, normalised and padded for the teacher."""
    if student_preprocessor._enable_normalize:
        images = images * student_preprocessor.std + student_preprocessor.mean
    if student_preprocessor._channel_conversion != teacher_preprocessor._channel_conversion:
        images = images.flip(1)  # Swaps red and blue.
    if teacher_preprocessor._enable_normalize:
        images = (images - teacher_preprocessor.mean) / teacher_preprocessor.std
    height, width = images.shape[2:]
    divisor = teacher_preprocessor.pad_size_divisor
    extra_rows = -height % divisor  # Up to the next multiple.
    extra_columns = -width % divisor
    return F.pad(images, (0, extra_columns, 0, extra_rows), value=teacher_preprocessor.pad_value)


def paired_maps(
    student: Sequence[Tensor], teacher: Sequence[Tensor], student_height: int, teacher_height: int
) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a student's and a teacher's map with the same stride, cropped to the same shape.

    Channels are cropped too. A new neck's channels mean nothing yet, so it does not matter which
    of the teacher's channels each is paired with.

    Args:
        student_height: The height in pixels of the batch that the student was given.
        teacher_height: The height in pixels of the batch that the teacher was given.
    """
    teacher_maps = _by_pyramid_level(teacher, teacher_height)
    pairs = []
    for level, student_map in _by_pyramid_level(student, student_height).items():
        if level not in teacher_maps:
            continue
        teacher_map = teacher_maps[level]
        channels = min(student_map.shape[1], teacher_map.shape[1])
        rows = min(student_map.shape[2], teacher_map.shape[2])
        columns = min(student_map.shape[3], teacher_map.shape[3])
        student_crop = student_map[:, :channels, :rows, :columns]
        teacher_crop = teacher_map[:, :channels, :rows, :columns]
        pairs.append((student_crop, teacher_crop))
    return pairs


def _by_pyramid_level(feature_maps: Sequence[Tensor], image_height: int) -> dict[int, Tensor]:
    """The maps by their level, which is log2 of the stride: level 3 has a stride of 8."""
    by_level = {}
    # Sizes are rounded up, so a small image's coarsest maps can have the same height. Going from
    # coarse to fine lets the finest of those maps overwrite the others.
    for feature_map in reversed(feature_maps):
        stride = image_height / feature_map.shape[2]
        by_level[round(math.log2(stride))] = feature_map
    return by_level


def feature_loss(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """One minus Pearson's correlation, as a mean over channels and a sum over levels.

    That is PKD (Cao et al., 2022). The student's channels must vary as the teacher's do, but may
    have any scale and offset.
    """
    losses = []
    for student_map, teacher_map in pairs:
        correlations = F.cosine_similarity(_centred(student_map), _centred(teacher_map), eps=1e-4)
        losses.append(1 - correlations.mean())
    return torch.stack(losses).sum()


def _centred(feature_map: Tensor) -> Tensor:
    """(B, C, H, W) as (C, B * H * W), with each channel's mean taken away."""
    channels = widen(feature_map).transpose(0, 1).flatten(1)
    return channels - channels.mean(dim=1, keepdim=True)


def share_anchors(student: Any, teacher: Any) -> bool:
    """Whether two heads score each class at the same places, for anchors of the same shapes."""
    from torchvision.ops import box_iou  # Here, as importing torchvision takes a second.

    for head in (student, teacher):
        if not isinstance(head, PriorRetinaHead) or not head.use_sigmoid_cls:
            return False
    student_grid = student.prior_generator
    teacher_grid = teacher.prior_generator
    if student_grid.strides != teacher_grid.strides:
        return False
    if student_grid.num_base_priors != teacher_grid.num_base_priors:
        return False
    for student_anchors, teacher_anchors in zip(
        student_grid.base_anchors, teacher_grid.base_anchors
    ):
        if box_iou(student_anchors, teacher_anchors).diagonal().min() < _SAME_ANCHOR_IOU:
            return False
    return True


def output_losses(
    student: PriorRetinaHead,
    student_outputs: Outputs,
    teacher: PriorRetinaHead,
    teacher_outputs: Outputs,
    teacher_labels: Tensor,
) -> tuple[Tensor, Tensor]:
    """Focal loss towards the teacher's scores, and GIoU towards its boxes where it scores high.

    Args:
        teacher_labels: For each of the student's classes, the teacher's label for that class.
    """
    student_logits, student_deltas = student_outputs
    teacher_logits, teacher_deltas = teacher_outputs
    num_classes = len(teacher_labels)

    teacher_scores = _anchor_rows(teacher_logits, num_classes, crop_to=student_logits).sigmoid()
    teacher_scores = teacher_scores.index_select(1, teacher_labels)
    logits = _anchor_rows(student_logits, num_classes, crop_to=student_logits)
    class_loss = focal_loss(logits, teacher_scores, _QUALITY_FOCAL).sum()

    student_boxes = _predicted_boxes(student, student_deltas, crop_to=student_logits)
    teacher_boxes = _predicted_boxes(teacher, teacher_deltas, crop_to=student_logits)
    giou_losses = 1 - pair_areas(student_boxes, teacher_boxes).giou(eps=1e-6)

    # The scores are squared, or the many background anchors would outweigh the few on objects.
    weights = teacher_scores.amax(dim=1).square()
    normaliser = weights.sum().clamp(min=1)
    box_loss = _BOX_WEIGHT * (giou_losses * weights).sum()
    return class_loss / normaliser, box_loss / normaliser


def _anchor_rows(outputs: Sequence[Tensor], width: int, crop_to: Sequence[Tensor]) -> Tensor:
    """A row of `width` numbers for each anchor of the batch, in the cells that `crop_to` has."""
    levels = []
    for output, other_map in zip(outputs, crop_to):
        rows, columns = other_map.shape[2:]
        cropped = output[..., :rows, :columns]
        levels.append(cropped.flatten(2).mT)  # (B, cells, A * width)
    all_cells = torch.cat(levels, dim=1)
    return widen(all_cells).reshape(-1, width)


def _predicted_boxes(
    head: PriorRetinaHead, deltas: Sequence[Tensor], crop_to: Sequence[Tensor]
) -> Tensor:
    """The xyxy box that a head predicts for each anchor, in the cells that `crop_to` has."""
    batch_size = len(deltas[0])
    grid = head.anchor_cache.grid(crop_to)
    anchors = grid.anchors.boxes.repeat(batch_size, 1)
    return decode_boxes(head.bbox_coder, anchors, _anchor_rows(deltas, 4, crop_to))
