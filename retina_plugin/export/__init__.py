"""Writing a model as an ONNX file, and checking that file."""

from retina_plugin.export.writing import export_onnx

__all__ = ['export_onnx']
