"""Finding the few anchors that can become detections, before anything is sorted or decoded."""

import math

import torch
from torch import Tensor

_SLACK = 1e-3  # In logits. The exact test is made later, on the scores.


def candidate_anchors(logits: Tensor, classes: int, score_thr: float, top_k: int) -> Tensor:
    """Mark the anchors that may hold one of an image's `top_k` scores above `score_thr`.

    Args:
        logits: (B, anchors * classes, H, W).
        top_k: No limit if 0 or less.

    Returns:
        (B, H, W, anchors) bool.
    """
    best = logits.unflatten(1, (-1, classes)).amax(dim=2).permute(0, 2, 3, 1).float()
    score_thr = min(score_thr, 0.999)  # Closer to 1, float32 scores are coarser than the slack.
    marked = best > (math.log(score_thr / (1 - score_thr)) - _SLACK if score_thr > 0 else -math.inf)
    for image, count in enumerate(marked.flatten(1).sum(dim=1).tolist()):
        if 0 < top_k < count:
            scores = best[image].sigmoid()
            marked[image] &= scores >= torch.topk(scores.flatten(), top_k).values[-1]
    return marked


def anchor_rows(maps: Tensor, marked: Tensor) -> Tensor:
    """The (marked anchors, K) rows of (B, anchors * K, H, W) maps, in MMDetection's order."""
    return maps.unflatten(1, (marked.shape[3], -1)).permute(0, 3, 4, 1, 2)[marked]
