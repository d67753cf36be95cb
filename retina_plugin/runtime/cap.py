"""How many boxes a model may give for an image or a tile.

A config's usual `max_per_img` is a benchmark's rule, and says nothing of what the model can see. So
it gives way to a cap that a crowd fits under. Any other value was someone's choice, and stands.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmengine import ConfigDict
from torch import Tensor, nn

from retina_plugin.runtime.nms import bounded, most_candidates
from retina_plugin.runtime.proposals import more_proposals

MAX_DETECTIONS = 10_000
COCO_CAP = 100
_BENCHMARK_CAPS = (COCO_CAP, 200, 300)  # COCO's, SSD's, and LVIS's, which torchvision has too.
_USUAL = (*_BENCHMARK_CAPS, 1000)  # A model file of format 2 has the last for its tiles.
_CAPPED, SURE = 0.9, 0.5  # Scores. With no cap, next to no threshold comes out above the first.
CHOOSE_AGAIN = 'To choose them again, train it for one more epoch with --load-from.'
_CANDIDATES_EACH = 10  # On a pyramid level, for each detection: MMDetection's own proportion.


def default_cap(configured: int, most: int = MAX_DETECTIONS) -> int:
    """The cap for a config's `max_per_img`, where there is room for `most`."""
    return most if configured in _USUAL else configured


def candidates_for(cap: int, configured: int, nms_pre: int) -> int:
    """Each level's candidates for this cap. Under a benchmark's rule, the config's own."""
    as_written = cap <= min(configured, max(_BENCHMARK_CAPS)) or nms_pre < 1
    return nms_pre if as_written else max(nms_pre, cap * _CANDIDATES_EACH)


def without_capped(thresholds: Mapping[str, float], seen: str | None) -> dict[str, float]:
    """A file's thresholds, with a lower one for each that can only have come from a cap.

    Files with no `seen` were validated on each image's best 100 boxes. In a crowd those are all
    right, so the best threshold seemed to be the score of the 100th.
    """
    too_high = [name for name, value in thresholds.items() if seen is None and value > _CAPPED]
    if too_high:
        warnings.warn(
            f"This older model's thresholds for {too_high[:5]} are over {_CAPPED}, as the cap of "
            f'{COCO_CAP} detections made them in a crowd, so {SURE} is used. {CHOOSE_AGAIN}',
            stacklevel=1,
        )
    return {**thresholds, **dict.fromkeys(too_high, SURE)}


def can_grow(head: Any) -> bool:
    """Whether more boxes are cheap. Not if each has a mask, or is one of a transformer's few."""
    masks = any('mask' in key for key in head.test_cfg) and getattr(head, 'with_mask', True)
    return bool(head.test_cfg.get('nms')) and not masks


def last_stage(model: nn.Module) -> Any:
    """The part whose `test_cfg` caps a detector's result, or None."""
    parts = (each for each in model.modules() if _cap_in(getattr(each, 'test_cfg', None)))
    return next(reversed(list(parts)), None)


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
    short: list[bool] = []
    final = getattr(last_stage(model), 'test_cfg', {}) if cap else {}

    def changed(own: Mapping[str, Any], cap: int) -> ConfigDict:
        nms_pre = candidates_for(cap, own['max_per_img'], own.get('nms_pre', -1))
        most = most_candidates(own['nms'], nms_pre if nms_pre > 0 else 2**62)

        def seen(scores: Tensor) -> None:
            short.append(len(scores) >= most and int((scores >= confident).sum()) >= most)

        return ConfigDict(own, max_per_img=cap, nms_pre=nms_pre, nms=bounded(own['nms'], cap, seen))

    saved = [
        (part, name, own)
        for part in (model.modules() if final.get('nms') else ())
        for name in ('test_cfg', 'tta_cfg')
        if _cap_in(own := getattr(part, name, {})) and (own == final or name == 'tta_cfg')
    ]
    for part, name, own in saved:
        setattr(part, name, changed(own, cap or 0))
    try:
        with more_proposals(model, cap if (cap or 0) > final.get('max_per_img', 0) else None):
            yield short
    finally:
        for part, name, own in saved:
            setattr(part, name, own)


def _cap_in(cfg: Any) -> bool:
    return isinstance(cfg, Mapping) and (cfg.get('max_per_img') or 0) > 0
