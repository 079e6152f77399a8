"""Captures the user's loss as a `Program`, a flat list of ops, and analyses it."""
