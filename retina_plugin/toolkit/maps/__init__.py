"""Detections as places on the Earth."""
