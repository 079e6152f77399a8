"""Fingerprints a job's code, data and settings, to tell whether it may continue an output folder's run."""
