"""Shards the weights of a plan that runs the graph, and gathers and reduces them segment by segment."""
