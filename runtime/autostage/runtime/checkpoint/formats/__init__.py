"""The files of a checkpoint, in each released format."""
