"""How many boxes a model may give for an image or a tile.

A config's usual `max_per_img` is a benchmark's rule, and says nothing of what the model can see. So
it gives way to a cap that a crowd fits under. Any other value was someone's choice, and stands.
"""

from collections.abc import Mapping
from typing import Any

MAX_DETECTIONS = 10_000
COCO_CAP = 100
SOFT_CANDIDATES = 20_000  # Soft-NMS keeps nearly all, so it can't stop early.
_BENCHMARK_CAPS = (COCO_CAP, 200, 300)  # COCO's, SSD's, and LVIS's, which torchvision has too.
_USUAL = (*_BENCHMARK_CAPS, 1000)  # The last is MMDetection's for proposals.
_CANDIDATES_EACH = 10  # On a pyramid level, for each detection: MMDetection's own proportion.


def default_cap(configured: int, most: int = MAX_DETECTIONS) -> int:
    """The cap for a config's `max_per_img`, where there is room for `most`."""
    return most if configured in _USUAL else configured


def candidates_for(cap: int, configured: int, nms_pre: int) -> int:
    """Each level's candidates for this cap. Under a benchmark's rule, the config's own."""
    as_written = cap <= min(configured, max(_BENCHMARK_CAPS)) or nms_pre < 1
    return nms_pre if as_written else max(nms_pre, cap * _CANDIDATES_EACH)


def most_candidates(nms: Mapping[str, Any], per_level: float) -> float:
    """With this many candidates or more, a view may have had others that NMS never saw."""
    return min(per_level, SOFT_CANDIDATES) if nms.get('type') == 'soft_nms' else per_level
