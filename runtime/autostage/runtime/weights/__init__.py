"""Gives a rank's part of the model its first values, from the model factory or from files."""
