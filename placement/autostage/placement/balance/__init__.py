"""Splits with the least top load, where a device may hold any vertices at all."""
