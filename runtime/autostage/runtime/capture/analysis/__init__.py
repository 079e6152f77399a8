"""Facts about a traced program: aliases, gradient flow, legal cuts and the blocks that can be divided."""
