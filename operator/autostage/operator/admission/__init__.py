"""Gives devices to jobs and takes them back: the scheduling loop, and each workload's state."""
