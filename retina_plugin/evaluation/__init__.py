"""Scoring detections: COCO's AP, best thresholds, and the plots that explain them."""

from retina_plugin.evaluation.loops import UnpaddedTestLoop, UnpaddedValLoop
from retina_plugin.evaluation.metric import RetinaMetric

__all__ = ['RetinaMetric', 'UnpaddedTestLoop', 'UnpaddedValLoop']
