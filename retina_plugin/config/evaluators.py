"""The evaluators of a config whose data sets `--data` has replaced."""

import inspect
from collections.abc import Mapping
from typing import Any

from mmdet.datasets.transforms import PackDetInputs
from mmdet.registry import METRICS
from mmengine import Config

from retina_plugin.config.lookup import datasets_of, dicts_in, type_name, unshared
from retina_plugin.config.sources import mentions

_OURS = 'RetinaMetric'
_USUAL_META_KEYS = inspect.signature(PackDetInputs).parameters['meta_keys'].default


def keep_own_evaluators(cfg: Config, stage: str) -> None:
    """Keep the metrics that the user's config names, for the new data. Ours replaces stock's."""
    kept = []
    for metric in _metrics_of(cfg, stage):
        if type_name(metric) == _OURS or _is_named(cfg, metric, stage):
            metric.pop('ann_file', None)  # It holds the labels of the config's own data.
            if isinstance(metric.get('metric'), list | tuple):  # The new data has no masks.
                metric['metric'] = [name for name in metric['metric'] if name != 'segm']
            kept.append(metric)
    if len(kept) > 1:
        cfg[f'{stage}_evaluator'] = kept
    else:
        cfg[f'{stage}_evaluator'] = kept[0] if kept else dict(type=_OURS)


def serve_evaluators(cfg: Config, stage: str) -> None:
    """Give the user's metrics each image's labels, and add ours, which chooses the thresholds."""
    metrics = _metrics_of(cfg, stage)
    theirs = [metric for metric in metrics if type_name(metric) != _OURS]
    if not theirs:
        return
    for step in dicts_in(datasets_of(cfg, stage)):
        if type_name(step) == 'PackDetInputs':
            # With no `ann_file`, CocoMetric reads the labels from there.
            keys = [*step.get('meta_keys', _USUAL_META_KEYS), 'instances']
            step['meta_keys'] = tuple(dict.fromkeys(keys))
    if len(theirs) == len(metrics):
        ours = dict(type=_OURS)
        if 'coco' in map(_prefix_of, theirs):
            ours['prefix'] = 'retina'
        cfg[f'{stage}_evaluator'] = [*metrics, ours]


def _metrics_of(cfg: Config, stage: str) -> list[Any]:
    """Copies, as configs often share one dict between val and test."""
    evaluator = unshared(cfg.get(f'{stage}_evaluator') or [])
    if isinstance(evaluator, Mapping):
        evaluator = evaluator.get('metrics', evaluator)  # An `Evaluator` holds its metrics there.
    return [evaluator] if isinstance(evaluator, Mapping) else list(evaluator)


def _is_named(cfg: Config, metric: Mapping[str, Any], stage: str) -> bool:
    """`test_evaluator = val_evaluator` names the metric for both."""
    if mentions(cfg, type_name(metric), stage):
        return True
    shares = mentions(cfg, 'val_evaluator', stage)
    return shares and mentions(cfg, type_name(metric), 'val')


def _prefix_of(metric: Mapping[str, Any]) -> str | None:
    kind = METRICS.get(metric['type']) if isinstance(metric['type'], str) else metric['type']
    return metric.get('prefix') or getattr(kind, 'default_prefix', None)
