"""Faster versions of the formulas one folder up, each tested against its original."""
