"""A scaling study: its points, what follows from them, and its CSV and plots."""
