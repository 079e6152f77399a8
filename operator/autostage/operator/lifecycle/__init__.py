"""Decides what happens to one job next, in pure functions. Start at `decide.py`."""
