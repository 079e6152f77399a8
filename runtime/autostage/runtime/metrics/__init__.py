"""Measures where the time and memory of a training run go. `reporting/prometheus.py` exports the figures."""
