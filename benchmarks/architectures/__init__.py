"""Trains every architecture of transformers that can be shrunk on two stages, against a plain loop."""
