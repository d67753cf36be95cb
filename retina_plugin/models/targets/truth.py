"""A batch's labels as a few tensors, made in the same few operations for any batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.fast.constants import constant
from retina_plugin.ops.matching import Padded


class Truth(NamedTuple):
    """B images, each filled up to M boxes with empty ones."""

    boxes: Padded
    labels: Tensor  # (B, M)
    scores: Tensor | None  # (B, M), where the data gives scores.
    regions: Padded  # To ignore.
    padding: Tensor  # (B, N) bool: the anchors that are off the image.
    labelled: Tensor | None  # (B, classes) bool, if some image does not label them all.


def truth_of(
    head: Head,
    grid: Grid,
    instances: Sequence[InstanceData],
    metas: Sequence[dict],
    ignored: Sequence[InstanceData | None] | None,
    rounded: Callable[[int], int] | None = None,
) -> Truth:
    """With `rounded`, every image counts as having `rounded(the most that any has)` boxes."""
    like = grid.anchors.boxes

    def padded(images: Sequence[InstanceData | None]) -> Padded:
        boxes = [
            like[:0] if each is None or 'bboxes' not in each else get_box_tensor(each.bboxes)
            for each in images
        ]
        lengths = [each.numel() // 4 for each in boxes]
        lengths = [rounded(max(lengths))] * len(boxes) if rounded else lengths
        values = _filled([each.flatten() for each in boxes], 4 * max(lengths), like)
        return Padded(values.float().unflatten(1, (-1, 4)), lengths)

    boxes, scores = padded(instances), None
    most = boxes.boxes.shape[1]
    labels = [each.labels for each in instances]
    if any('scores' in each for each in instances):
        ones = constant((1.0,), like)
        given = [each.get('scores', ones.expand(len(each.labels))) for each in instances]
        scores = _filled(given, most, like).float()
    border = head.train_cfg.get('allowed_border', -1)
    masks = [head.anchor_cache.padding(grid, meta, head.padding, border) for meta in metas]
    return Truth(
        boxes=boxes,
        labels=_filled(labels, most, labels[0]).long(),
        scores=scores,
        regions=padded(ignored or [None] * len(instances)),
        padding=torch.stack(masks),
        labelled=_labelled(metas, head.num_classes, like),
    )


def _filled(rows: Sequence[Tensor], length: int, like: Tensor) -> Tensor:
    """(rows, length), with zeros after each row's own values."""
    zeros = like.new_zeros(length)
    pieces = [piece for row in rows for piece in (row, zeros[len(row) :])]
    return torch.cat(pieces).view(len(rows), length)


def _labelled(metas: Sequence[dict], classes: int, like: Tensor) -> Tensor | None:
    unlabelled = [frozenset(meta.get('unlabelled_classes', ())) for meta in metas]
    if not any(unlabelled):
        return None
    rows = (tuple(float(label not in some) for label in range(classes)) for some in unlabelled)
    return torch.stack([constant(row, like) for row in rows]).bool()
