"""Moves tensors between files and the ranks that hold them, each rank doing its own part."""
