"""From the user's files to batches: reading rows, tokenizing them once, packing and padding."""
