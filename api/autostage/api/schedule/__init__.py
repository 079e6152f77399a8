"""The order of a plan's passes and transfers, and the proof that it cannot deadlock."""
