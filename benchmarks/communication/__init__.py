"""Gradient exchange on slow networks, against stock DDP."""
