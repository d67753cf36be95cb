"""Putting a trained model to work: prediction, tiles and ONNX."""

from retina_plugin.deploy.detections import Detections
from retina_plugin.deploy.detector import Detector
from retina_plugin.deploy.onnx_export import export_onnx
from retina_plugin.deploy.onnx_score import score_onnx

__all__ = ['Detections', 'Detector', 'export_onnx', 'score_onnx']
