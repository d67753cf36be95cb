"""Turning a head's outputs into detections: MMDetection's decoding, on the candidates alone."""

from collections.abc import Sequence

import torch
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.protocol import Head
from retina_plugin.ops.candidates import anchor_rows, candidate_anchors
from retina_plugin.ops.constants import widen


def marked_anchors(head: Head, logits: Sequence[Tensor], cfg: ConfigDict) -> list[Tensor]:
    """For each level, a (B, H, W, anchors) mask with every anchor that decoding would keep."""
    plain_sigmoid = head.use_sigmoid_cls and not hasattr(head.loss_cls, 'get_activation')
    if head.threshold_first and plain_sigmoid:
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
