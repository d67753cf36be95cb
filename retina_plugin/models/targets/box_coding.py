"""Boxes to offsets and back, with any coder.

MMDetection's `DeltaXYWHBBoxCoder` would make a GPU wait, so `ops/box_deltas.py` stands in for it.
"""

from typing import Any

from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from retina_plugin.models.fast.fallback import overrides, record_methods
from retina_plugin.ops import box_deltas

record_methods(DeltaXYWHBBoxCoder)


def encode_boxes(coder: Any, anchors: Tensor, boxes: Tensor) -> Tensor:
    """The (N, 4) deltas that turn these anchors into these xyxy boxes."""
    if _is_stock_delta_coder(coder):
        return box_deltas.encode(anchors, boxes, tuple(coder.means), tuple(coder.stds))
    return coder.encode(anchors, boxes)


def decode_boxes(coder: Any, anchors: Tensor, deltas: Tensor) -> Tensor:
    """The (N, 4) xyxy boxes that these deltas make of these anchors."""
    if _is_stock_delta_coder(coder):
        return box_deltas.decode(anchors, deltas, tuple(coder.means), tuple(coder.stds))
    return get_box_tensor(coder.decode(anchors, deltas))


def _is_stock_delta_coder(coder: Any) -> bool:
    return (
        type(coder) is DeltaXYWHBBoxCoder
        and not coder.add_ctr_clamp
        and not any(overrides(coder, 'encode', 'decode'))
    )
