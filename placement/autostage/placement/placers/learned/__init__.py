"""The learned placer: a graph network proposes a device for each group of ops; local search refines that."""
