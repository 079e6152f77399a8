"""Turns the user's loss into a `Program` with `torch.export`."""
