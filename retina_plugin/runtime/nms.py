"""NMS whose work follows the boxes that are wanted, not the candidates.

One pass over n candidates takes time, and on a GPU memory, in proportion to n squared. A box's fate
depends only on better ones, so taking them in blocks, best first, gives the same boxes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmcv import ops
from torch import Tensor

_FIRST_BLOCK, _LARGEST_BLOCK = 2048, 32768
_SOFT_CANDIDATES = 20_000  # Soft-NMS keeps nearly all, so it can't stop early.


def most_candidates(nms: Mapping[str, Any], per_level: int) -> int:
    """With this many candidates or more, a view may have had others that NMS never saw."""
    return min(per_level, _SOFT_CANDIDATES) if nms.get('type') == 'soft_nms' else per_level


def bounded(
    nms: Mapping[str, Any], limit: int, seen: Callable[[Tensor], None] | None = None
) -> dict[str, Any]:
    """A `test_cfg.nms` that may stop once it has kept over `limit` boxes.

    Args:
        seen: Is given the candidates' scores at each run.
    """
    kind = nms.get('type', 'nms')
    if kind not in ('nms', 'soft_nms'):
        return dict(nms)

    def run(boxes: Tensor, scores: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
        if seen:
            seen(scores)
        order = scores.argsort(descending=True, stable=True)
        if kind == 'soft_nms':
            rows = order[:_SOFT_CANDIDATES]
            scored, picks = ops.soft_nms(boxes[rows], scores[rows], **settings)
            return scored, rows[picks]
        kept, done = order[:0], 0
        while done < len(order) and len(kept) <= limit:
            block = order[done : done + min(max(done, _FIRST_BLOCK), _LARGEST_BLOCK)]
            rows, done = torch.cat([kept, block]), done + len(block)
            kept = rows[ops.nms(boxes[rows], scores[rows], **settings)[1]]
        return torch.cat([boxes[kept], scores[kept, None]], dim=1), kept

    return dict(nms, type=run, split_thr=math.inf)
