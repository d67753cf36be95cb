"""Analyses, benchmarks and sweeps."""
