"""Runs the independent ops of a stage on several CUDA streams."""
