"""The learned placer: a graph network proposes placements, and a local search refines them."""
