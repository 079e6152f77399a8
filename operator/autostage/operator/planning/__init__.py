"""Runs the planner in worker processes, and finds how fast a job would be at each size."""
