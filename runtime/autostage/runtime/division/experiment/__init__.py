"""Checks on a few real samples that passes over parts of a batch add up to one over all of it."""
