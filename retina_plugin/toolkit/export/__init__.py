"""Writing a model as an ONNX file, checking that file, and quantising it."""
