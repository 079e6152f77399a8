"""Runs a stage through `torch.compile`."""
