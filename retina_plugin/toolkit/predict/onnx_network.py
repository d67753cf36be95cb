from retina_plugin.runtime.onnx_network import OnnxNetwork  # noqa: F401  TEMPORARY
