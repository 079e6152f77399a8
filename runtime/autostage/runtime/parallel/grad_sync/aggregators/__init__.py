"""Sums gradients in separate aggregator processes."""
