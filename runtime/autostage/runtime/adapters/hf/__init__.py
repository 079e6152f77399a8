"""The parts of `Training.from_trainer`."""
