"""Room for a crowd in a two-stage detector, which finds no more objects than it has proposals."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mmdet.models import RPNHead
from mmengine import ConfigDict
from torch import Tensor, nn

_LIKELY = 0.7  # The objectness from which an anchor is not lost for want of room.


@contextmanager
def more_proposals(model: nn.Module, cap: int | None) -> Iterator[None]:
    """Within the block, an image has as many proposals as its likely anchors need, up to `cap`.

    Each one costs a pass of the second stage. So an image that needs no more than the config gives
    is left as it is, and so is every image if there is no `cap`.
    """
    heads = _proposing_heads(model) if cap else []
    for head in heads:
        head._predict_by_feat_single = partial(_propose, head, cap or 0)
    try:
        yield
    finally:
        for head in heads:
            del head._predict_by_feat_single


@contextmanager
def watch_proposals(model: nn.Module) -> Iterator[list[bool]]:
    """Yields, for each image that is run in the block, whether `more_proposals` would add any."""
    are_short: list[bool] = []

    def note(head: Any, given: Any, outputs: tuple[Sequence[Tensor], ...]) -> None:
        cfg = head.test_cfg
        for logits in zip(*outputs[0]):
            likely = _likely_by_level(logits)
            is_level_short = 0 < cfg.get('nms_pre', -1) < max(likely)
            are_short.append(is_level_short or sum(likely) > cfg['max_per_img'])

    with ExitStack() as hooks:
        for head in _proposing_heads(model):
            hooks.enter_context(head.register_forward_hook(note))
        yield are_short


def _proposing_heads(model: nn.Module) -> list[Any]:
    heads = (part for part in model.modules() if isinstance(part, RPNHead))
    return [head for head in heads if head.use_sigmoid_cls and head.test_cfg]


def _likely_by_level(logits: Sequence[Tensor]) -> list[int]:
    return [int((level.sigmoid() >= _LIKELY).sum()) for level in logits]


def _propose(head: Any, cap: int, cls_score_list: Sequence[Tensor], cfg: Any, **rest: Any) -> Any:
    cfg = ConfigDict(cfg or head.test_cfg)
    likely = _likely_by_level(cls_score_list)
    if cfg.get('nms_pre', -1) > 0:
        cfg.nms_pre = max(cfg.nms_pre, min(max(likely), cap * len(likely)))
    cfg.max_per_img = max(cfg.max_per_img, min(sum(likely), cap))
    return type(head)._predict_by_feat_single(head, cls_score_list=cls_score_list, cfg=cfg, **rest)
