"""Reading any evaluator's metrics: one by its name, the one that ranks models, and a summary."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from retina_plugin.evaluation.false_alarms import PER_IMAGE
from retina_plugin.evaluation.metric import CAP_LIFTED_FOR
from retina_plugin.messages import points

_SHOWN = {'AP': 'bbox_mAP', 'AP50': 'bbox_mAP_50', 'AP75': 'bbox_mAP_75', 'AR': 'bbox_AR'}
_AP_OR_AR = re.compile(r'(?<![A-Z])(AP|AR)(?![A-Za-z])')  # As in mAP, AP50 and AR@100.


def flat_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics that JSON can hold as numbers."""
    scalars = {key: value for key, value in metrics.items() if isinstance(value, numbers.Real)}
    return {key: float(value) for key, value in scalars.items() if math.isfinite(value)}


def metric_named(metrics: Mapping[str, float], name: str, default: Any = None) -> Any:
    """A metric's value, whatever prefix its evaluator gave it. COCO's comes first."""
    keys = (f'coco/{name}', *(key for key in metrics if key.rpartition('/')[2] == name))
    return next((metrics[key] for key in keys if key in metrics), default)


def main_score(metrics: Mapping[str, float]) -> float | None:
    """COCO's box AP, or else the first mAP that the evaluator gives."""
    first = next((value for key, value in metrics.items() if key.endswith('mAP')), None)
    return metric_named(metrics, 'bbox_mAP', first)


def headline(metrics: Mapping[str, float]) -> str:
    """The few metrics that people look at first, on one line, with AP and AR out of 100."""
    scores = {name: metric_named(metrics, key) for name, key in _SHOWN.items()}
    if all(value is None for value in scores.values()):
        scores = {key: value for key, value in metrics.items() if _is_score(key)}
    parts = [_worded(name, value) for name, value in scores.items() if value is not None]
    objects = metric_named(metrics, CAP_LIFTED_FOR)
    if objects:
        parts.append(f"(COCO's cap of 100 boxes is lifted: an image has {objects:,.0f} objects)")
    others = {
        'false alarms an empty image': metric_named(metrics, PER_IMAGE),
        'validation loss': metrics.get('val_loss'),
    }
    parts += [_worded(name, value) for name, value in others.items() if value is not None]
    return '  '.join(parts)


def _is_score(key: str) -> bool:
    return 'loss' not in key and PER_IMAGE not in key and key not in ('epoch', 'step')


def _worded(name: str, value: float) -> str:
    if not _AP_OR_AR.search(name):
        return f'{name} {value:.3f}'
    return f'{name} {points(value)}' if value >= 0 else f'{name} undefined'
