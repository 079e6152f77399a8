"""Follows the tokens of a sample through a program, to find what each rank can do for its own tokens."""
