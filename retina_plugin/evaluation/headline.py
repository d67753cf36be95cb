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
    key = _key_of(metrics, name)
    return default if key is None else metrics[key]


def main_score(metrics: Mapping[str, float]) -> float | None:
    """COCO's box AP, or else the first mAP that the evaluator gives."""
    first = next((value for key, value in metrics.items() if key.endswith('mAP')), None)
    return metric_named(metrics, 'bbox_mAP', first)


def headline(metrics: Mapping[str, float]) -> str:
    """The few metrics that people look at first, on one line, with AP and AR out of 100."""
    ap_key = _key_of(metrics, 'bbox_mAP')
    if ap_key is None:
        scores = {key: value for key, value in metrics.items() if _is_score(key)}
    else:
        prefix = ap_key.removesuffix('bbox_mAP')  # All are then of one evaluator.
        scores = {
            name: metrics[prefix + key] for name, key in _SHOWN.items() if prefix + key in metrics
        }
    parts = [_worded(name, value) for name, value in scores.items()]
    parts += _on_lifted_cap(metrics, ap_key)
    others = {
        'false alarms an empty image': metric_named(metrics, PER_IMAGE),
        'validation loss': metrics.get('val_loss'),
    }
    parts += [_worded(name, value) for name, value in others.items() if value is not None]
    return '  '.join(parts)


def _on_lifted_cap(metrics: Mapping[str, float], shown_key: str | None) -> list[str]:
    lifted_key = _key_of(metrics, CAP_LIFTED_FOR)
    if lifted_key is None:
        return []
    note = f"(COCO's cap of 100 boxes is lifted: an image has {metrics[lifted_key]:,.0f} objects)"
    own_key = lifted_key.replace(CAP_LIFTED_FOR, 'bbox_mAP')
    if shown_key in (None, own_key) or own_key not in metrics:
        return [note]
    # The AP that was shown is another metric's, such as CocoMetric's, which still counts 100.
    return [_worded(own_key, metrics[own_key]), note]


def _key_of(metrics: Mapping[str, float], name: str) -> str | None:
    keys = (f'coco/{name}', *(key for key in metrics if key.rpartition('/')[2] == name))
    return next((key for key in keys if key in metrics), None)


def _is_score(key: str) -> bool:
    is_shown_apart = any(word in key for word in ('loss', PER_IMAGE, CAP_LIFTED_FOR))
    return not is_shown_apart and key not in ('epoch', 'step')


def _worded(name: str, value: float) -> str:
    if not _AP_OR_AR.search(name):
        return f'{name} {value:.3f}'
    return f'{name} {points(value)}' if value >= 0 else f'{name} undefined'
