"""Formulas of optional methods that are not in the paper."""
