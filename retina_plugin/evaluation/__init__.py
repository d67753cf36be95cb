"""Scoring detections: COCO's AP, best thresholds, and the plots that explain them."""
