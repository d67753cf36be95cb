"""Putting a trained model to work: the detector and its output files."""
