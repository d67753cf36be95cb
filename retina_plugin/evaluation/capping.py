"""Giving an MMDetection model another cap on its detections. `runtime.cap` says which."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine import ConfigDict
from torch import Tensor, nn

from retina_plugin.evaluation.nms import bounded
from retina_plugin.evaluation.proposals import more_proposals
from retina_plugin.runtime.cap import candidates_for, most_candidates


def can_grow(head: Any) -> bool:
    """Whether more boxes are cheap. Not if each has a mask, or is one of a transformer's few."""
    masks = any('mask' in key for key in head.test_cfg) and getattr(head, 'with_mask', True)
    return bool(head.test_cfg.get('nms')) and not masks


def last_stage(model: nn.Module) -> Any:
    """The part whose `test_cfg` caps a detector's result, or None."""
    parts = [part for part in model.modules() if _has_cap(getattr(part, 'test_cfg', None))]
    return parts[-1] if parts else None


def nms_of(model: nn.Module) -> dict[str, Any]:
    """The `test_cfg.nms` that gives a detector's result. It is empty for one that has none."""
    stage = last_stage(model)
    return {} if stage is None else dict(stage.test_cfg.get('nms') or {})


@contextmanager
def with_cap(model: nn.Module, cap: int | None, confident: float) -> Iterator[list[bool]]:
    """Within the block, a detector that runs its own NMS gives up to `cap` boxes.

    Yields:
        For each run of NMS, whether candidates that score `confident` may have been left out.
    """
    ran_short: list[bool] = []
    if not cap:
        yield ran_short
        return

    def changed(own: Mapping[str, Any]) -> ConfigDict:
        nms_pre = candidates_for(cap, own['max_per_img'], own.get('nms_pre', -1))
        most = most_candidates(own['nms'], nms_pre if nms_pre > 0 else math.inf)

        def note(scores: Tensor) -> None:
            ran_short.append(len(scores) >= most and int((scores >= confident).sum()) >= most)

        return ConfigDict(own, max_per_img=cap, nms_pre=nms_pre, nms=bounded(own['nms'], cap, note))

    final = getattr(last_stage(model), 'test_cfg', {})
    saved = list(_holders(model, final)) if final.get('nms') else []
    for part, name, own in saved:
        setattr(part, name, changed(own))
    try:
        with more_proposals(model, cap if cap > final.get('max_per_img', 0) else None):
            yield ran_short
    finally:
        for part, name, own in saved:
            setattr(part, name, own)


def _holders(model: nn.Module, final: Mapping[str, Any]) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each part that holds the `final` test_cfg, or a cap for joining flipped views."""
    for part in model.modules():
        for name in ('test_cfg', 'tta_cfg'):
            own = getattr(part, name, {})
            if _has_cap(own) and (own == final or name == 'tta_cfg'):
                yield part, name, own


def _has_cap(cfg: Any) -> bool:
    return isinstance(cfg, Mapping) and (cfg.get('max_per_img') or 0) > 0
