"""Reads and writes tensors whose pieces are spread over ranks."""
