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

from retina_plugin.runtime.cap import SOFT_CANDIDATES

_FIRST_BLOCK = 2048
_LARGEST_BLOCK = 32768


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
            rows = order[:SOFT_CANDIDATES]
            scored, picks = ops.soft_nms(boxes[rows], scores[rows], **settings)
            return scored, rows[picks]
        kept = order[:0]
        done = 0
        while done < len(order) and len(kept) <= limit:
            block = order[done : done + min(max(done, _FIRST_BLOCK), _LARGEST_BLOCK)]
            done += len(block)
            rows = torch.cat([kept, block])
            kept = rows[ops.nms(boxes[rows], scores[rows], **settings)[1]]
        return torch.cat([boxes[kept], scores[kept, None]], dim=1), kept

    return dict(nms, type=run, split_thr=math.inf)
