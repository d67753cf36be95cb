"""Faster ways to the same numbers, and when each falls back to MMDetection's own."""
