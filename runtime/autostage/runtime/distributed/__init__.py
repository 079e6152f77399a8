"""A rank's place among the others: its device mesh, and the weights that it holds."""
