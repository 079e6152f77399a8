"""Attention between ranks that each have some of a sample's tokens."""
