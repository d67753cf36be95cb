"""From an image file to its detections, around a network: read, resize, tile, merge, threshold.

It needs only NumPy and OpenCV, and ONNX Runtime for an exported file, so `export --bundle` copies
it as it is. Any other library is imported by the one image format that needs it.
"""
