"""Graph partitioning on published profiles, with contiguous splits and with any splits."""
