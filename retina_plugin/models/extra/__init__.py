"""Optional backbones, detectors and losses that are not in the paper."""
