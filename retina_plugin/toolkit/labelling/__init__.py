"""A model's detections as labels for a person to correct."""
