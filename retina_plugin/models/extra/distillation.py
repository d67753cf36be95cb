"""What a student learns from a teacher that is shown the same batch. None of it has weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from retina_plugin.models.head import PriorRetinaHead
from retina_plugin.models.targets.level_losses import BoxRows
from retina_plugin.ops import box_deltas
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.focal import Focal, focal_loss

Outputs = tuple[Sequence[Tensor], Sequence[Tensor]]  # A head's logits and deltas, by level.

_TOWARDS_SCORES = Focal(alpha=None, cutoff=-1.0, quality=True)  # Least where they are equal.
_BOX_WEIGHT = 2.0
_ALIKE = 0.6  # IoU. Anchors that differ by more are matched to other objects.


def shown_to(theirs: Any, ours: Any, images: Tensor) -> Tensor:
    """A batch from the preprocessor `ours`, as the preprocessor `theirs` would have given it."""
    if ours._enable_normalize:
        images = images * ours.std + ours.mean
    if ours._channel_conversion != theirs._channel_conversion:
        images = images.flip(1)
    if theirs._enable_normalize:
        images = (images - theirs.mean) / theirs.std
    below, beside = (-side % theirs.pad_size_divisor for side in images.shape[2:])
    return F.pad(images, (0, beside, 0, below), value=theirs.pad_value)


def paired(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], height: int, their_height: int
) -> list[tuple[Tensor, Tensor]]:
    """The maps that have the same stride, each cut to the cells and channels that both have.

    A new neck's channels mean nothing yet, so any of them may be matched with any other.
    """
    by_stride = _by_stride(theirs, their_height)
    pairs = []
    for stride, own in _by_stride(ours, height).items():
        if (other := by_stride.get(stride)) is not None:
            shared = tuple(map(slice, map(min, own.shape, other.shape)))
            pairs.append((own[shared], other[shared]))
    return pairs


def _by_stride(maps: Sequence[Tensor], height: int) -> dict[int, Tensor]:
    # Sizes are rounded up, so the coarsest maps of a small image can be alike. The first counts.
    return {round(math.log2(height / each.shape[2])): each for each in reversed(maps)}


def feature_loss(pairs: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """One less Pearson's correlation, as a mean over channels and a sum over levels.

    That is PKD (Cao et al., 2022). It asks for the teacher's patterns, at any scale and offset.
    """

    def centred(level: Tensor) -> Tensor:
        channels = widen(level).transpose(0, 1).flatten(1)
        return channels - channels.mean(dim=1, keepdim=True)

    alike = (F.cosine_similarity(centred(own), centred(other), eps=1e-4) for own, other in pairs)
    return torch.stack([1 - each.mean() for each in alike]).sum()


def share_anchors(ours: Any, theirs: Any) -> bool:
    """Whether two heads score each class at the same places, for anchors of the same shapes."""
    if not all(isinstance(one, PriorRetinaHead) and one.use_sigmoid_cls for one in (ours, theirs)):
        return False
    own, other = ours.prior_generator, theirs.prior_generator
    if (own.strides, own.num_base_priors) != (other.strides, other.num_base_priors):
        return False
    shapes = zip(own.base_anchors, other.base_anchors)
    return all(box_iou(*pair).diagonal().min() >= _ALIKE for pair in shapes)


def output_losses(
    head: PriorRetinaHead, ours: Outputs, teacher: PriorRetinaHead, theirs: Outputs, order: Tensor
) -> tuple[Tensor, Tensor]:
    """Focal loss towards the teacher's scores, and GIoU towards its boxes where it scores high.

    Args:
        order: The teacher's label for each of the student's.
    """
    sizes = [level.shape[2:] for level in ours[0]]

    def rows(maps: Sequence[Tensor], width: int) -> Tensor:
        cut = (level[..., :h, :w].flatten(2).mT for level, (h, w) in zip(maps, sizes))
        return widen(torch.cat([*cut], dim=1)).reshape(-1, width)

    def boxes(of: PriorRetinaHead, deltas: Sequence[Tensor]) -> Tensor:
        anchors = of.anchor_cache.grid(ours[0]).anchors.boxes.repeat(len(deltas[0]), 1)
        return BoxRows(of, rows(deltas, 4), anchors, anchors).predicted

    scores = rows(theirs[0], len(order)).sigmoid().index_select(1, order)
    of_class = focal_loss(rows(ours[0], len(order)), scores, _TOWARDS_SCORES).sum()
    areas = box_deltas.shared_areas(boxes(head, ours[1]), boxes(teacher, theirs[1]))
    misfit = 1 - box_deltas.giou(*areas, 1e-6)
    # Squared, or the many background anchors would outweigh the few on objects.
    weights = scores.amax(dim=1).square()
    total = weights.sum().clamp(min=1)
    return of_class / total, _BOX_WEIGHT * (misfit * weights).sum() / total
