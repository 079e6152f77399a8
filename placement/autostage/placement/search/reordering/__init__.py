"""Looks for another topological order of a graph's ops, whose contiguous cuts are better balanced."""
