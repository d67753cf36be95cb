"""Turning a head's outputs into detections: MMDetection's decoding, on the candidates alone."""

from collections.abc import Sequence

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.targets.level_losses import as_rows
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.fast.candidates import anchor_rows, candidate_anchors
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.voting import vote


def has_plain_sigmoid(head: Head) -> bool:
    """Whether a class's score is the sigmoid of its logit alone."""
    return head.use_sigmoid_cls and not hasattr(head.loss_cls, 'get_activation')


def voted(
    head: Head, logits: Sequence[Tensor], deltas: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """The float32 outputs that decode to the boxes and scores that the anchors vote for."""
    grid, images, coder = head.anchor_cache.grid(logits), len(logits[0]), head.bbox_coder
    anchors = [level.repeat(images, 1) for level in grid.anchors.boxes.split(grid.counts)]
    offsets = [widen(as_rows(level.detach(), 4)) for level in deltas]
    before = [get_box_tensor(level) for level in map(coder.decode, anchors, offsets)]
    rows = [widen(as_rows(level.detach(), head.num_classes)) for level in logits]

    def by_image(levels: list[Tensor]) -> list[Tensor]:
        return [level.unflatten(0, (images, -1)) for level in levels]

    scored, after = vote(by_image(rows), by_image(before), grid.sizes)
    # Only the change is encoded, as a coder's `encode` need not quite undo its `decode`.
    moved = [
        own + coder.encode(priors, new.flatten(0, 1)) - coder.encode(priors, old)
        for own, priors, old, new in zip(offsets, anchors, before, after)
    ]

    def maps(level: Tensor, size: Sequence[int]) -> Tensor:
        return level.reshape(images, *size, -1).permute(0, 3, 1, 2)

    return [*map(maps, scored, grid.sizes)], [*map(maps, moved, grid.sizes)]


def marked_anchors(head: Head, logits: Sequence[Tensor], cfg: ConfigDict) -> list[Tensor]:
    """For each level, a (B, H, W, anchors) mask with every anchor that decoding would keep."""
    if head.threshold_first and has_plain_sigmoid(head):
        limits = cfg.get('score_thr', 0), cfg.get('nms_pre', -1)
        return [candidate_anchors(level.detach(), head.num_classes, *limits) for level in logits]
    return [
        level.new_ones(len(level), *level.shape[2:], head.num_base_priors, dtype=torch.bool)
        for level in logits
    ]


def detect(
    head: Head,
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    marked: Sequence[Tensor],
    metas: Sequence[dict],
    cfg: ConfigDict | None,
    rescale: bool,
    with_nms: bool,
) -> list[InstanceData]:
    """Decode each image's marked anchors in float32. Half-precision NMS would keep duplicates."""
    grid = head.anchor_cache.grid(logits)
    anchors = grid.anchors.boxes.split(grid.counts)

    def compact(maps: Sequence[Tensor], image: int) -> list[Tensor]:
        """Each level's marked anchors as a (K, n, 1) map with one anchor a cell."""
        one = slice(image, image + 1)
        rows = (anchor_rows(level[one].detach(), mask[one]) for level, mask in zip(maps, marked))
        return [widen(level).T[:, :, None] for level in rows]

    return [
        head._predict_by_feat_single(
            cls_score_list=compact(logits, image),
            bbox_pred_list=compact(deltas, image),
            score_factor_list=[None] * len(logits),
            mlvl_priors=[level[mask[image].flatten()] for level, mask in zip(anchors, marked)],
            img_meta=meta,
            cfg=cfg,
            rescale=rescale,
            with_nms=with_nms,
        )
        for image, meta in enumerate(metas)
    ]
