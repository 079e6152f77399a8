"""Measures where the time and memory of a training run go."""
