"""Keeps the optimizer's state in host memory, for `plan.offload`."""
