"""The parts of `Training.from_lightning`."""
