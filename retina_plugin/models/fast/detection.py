"""Turning a head's outputs into detections: MMDetection's decoding, on the candidates alone."""

import copy
from collections.abc import Iterator, Sequence

import torch
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from retina_plugin.models.fast.fallback import overrides
from retina_plugin.models.targets.anchor_cache import Grid
from retina_plugin.models.targets.protocol import Head
from retina_plugin.ops.fast.candidates import Candidates, best_candidates
from retina_plugin.ops.fast.constants import widen
from retina_plugin.ops.layout import rows_by_image


def has_plain_sigmoid(head: Head) -> bool:
    """Whether a class's score is the sigmoid of its logit alone."""
    return head.use_sigmoid_cls and not hasattr(head.loss_cls, 'get_activation')


def decoding_obstacles(head: Head, cfg: ConfigDict) -> Iterator[str]:
    """The reasons why every anchor must be decoded by MMDetection's own code."""
    if not has_plain_sigmoid(head):
        yield 'a score is not the sigmoid of one logit'
    if cfg.get('nms_pre', -1) < 1:
        yield 'test_cfg has no nms_pre'
    yield from overrides(head, '_predict_by_feat_single')


def find_candidates(head: Head, logits: Sequence[Tensor], cfg: ConfigDict) -> Candidates:
    """The pairs of an anchor and a class that `cfg` lets through to NMS."""
    detached = [level.detach() for level in logits]
    return best_candidates(detached, head.num_classes, cfg.get('score_thr', 0), cfg['nms_pre'])


def candidate_mask(candidates: Candidates, grid: Grid, batch_size: int) -> Tensor:
    """(B, N) bool: the anchors whose boxes `detect` will read."""
    mask = torch.zeros(batch_size, len(grid.anchors), dtype=torch.bool)
    mask[candidates.images, candidates.anchors] = True
    return mask


def detect(
    head: Head,
    candidates: Candidates,
    deltas: Sequence[Tensor],
    metas: Sequence[dict],
    cfg: ConfigDict,
    rescale: bool,
    with_nms: bool = True,
) -> list[InstanceData]:
    """Decode each image's candidates in float32. Half-precision NMS would keep duplicates."""
    anchors = head.anchor_cache.grid(deltas).anchors.boxes
    delta_rows = rows_by_image([level.detach() for level in deltas], 4)  # (B, N, 4)
    candidates_by_image = candidates.by_image(len(delta_rows))
    detections = []
    for meta, image_deltas, found in zip(metas, delta_rows, candidates_by_image):
        found_anchors = anchors[found.anchors]
        found_deltas = widen(image_deltas[found.anchors])
        boxes = head.bbox_coder.decode(found_anchors, found_deltas, max_shape=meta['img_shape'])
        instances = InstanceData(bboxes=boxes, scores=found.scores, labels=found.labels)
        own_cfg = copy.deepcopy(cfg)  # An override of `_bbox_post_process` may edit the config.
        detections.append(
            head._bbox_post_process(
                results=instances, cfg=own_cfg, rescale=rescale, with_nms=with_nms, img_meta=meta
            )
        )
    return detections
