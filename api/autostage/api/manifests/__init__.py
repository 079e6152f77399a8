"""Reads and validates the files that users write: jobs, queues, node lists and Helm values."""
