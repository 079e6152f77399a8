"""Which nodes and pods hold the ranks of each stage."""
