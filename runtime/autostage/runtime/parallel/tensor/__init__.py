"""Tensor parallelism, as a rewrite of the traced graph."""
