"""Costs and improves placements that give any run of ops to any device, so that the chunks form a graph."""
