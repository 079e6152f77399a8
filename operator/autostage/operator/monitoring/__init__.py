"""Metrics that describe the cluster. Each is worked out afresh, so a series goes with its object."""
