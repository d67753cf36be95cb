"""Choosing the precision, the batch and the workers that suit the machine."""
