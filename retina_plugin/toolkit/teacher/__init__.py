"""Learning from a more accurate model, on labelled and unlabelled images."""
