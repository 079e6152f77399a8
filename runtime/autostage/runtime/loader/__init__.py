"""Serves each replica its micro-batches, loaded ahead where that pays."""
