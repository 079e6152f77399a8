"""Runs each op on the tokens that a rank has, for context and for sequence parallelism."""
