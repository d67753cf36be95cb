"""Scoring detections: COCO's AP, best thresholds, and the plots that explain them."""

from retina_plugin.evaluation.loops import UnpaddedTestLoop, UnpaddedValLoop
from retina_plugin.evaluation.metric import RetinaMetric, evaluation_of, retina_metrics
from retina_plugin.evaluation.outcome import Evaluation

__all__ = [
    'Evaluation',
    'RetinaMetric',
    'UnpaddedTestLoop',
    'UnpaddedValLoop',
    'evaluation_of',
    'retina_metrics',
]
