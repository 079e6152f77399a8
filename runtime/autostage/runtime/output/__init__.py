"""The layout and the ownership of a run's output folder. It imports no torch."""
