"""Times work on a CPU or a GPU."""
