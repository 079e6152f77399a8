"""Experiment trackers, for `training.logTo`. Each runs in a process of its own, and imports no torch."""
