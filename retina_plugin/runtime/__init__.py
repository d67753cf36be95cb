"""From a network's boxes to an image's detections."""
