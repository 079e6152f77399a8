"""Checks that the API server would accept a plan's pods, and that the nodes have room for them."""
