"""Writing a model as an ONNX file, checking that file, and quantising it."""

from retina_plugin.export.result import Exported
from retina_plugin.export.writing import export_model, export_onnx

__all__ = ['Exported', 'export_model', 'export_onnx']
