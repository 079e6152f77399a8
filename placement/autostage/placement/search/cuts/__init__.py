"""Ways to cut the chain of one candidate into contiguous chunks."""
