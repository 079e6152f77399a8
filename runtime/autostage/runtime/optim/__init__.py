"""Builds and steps the user's optimizer, and finds out whether it works on parts of the model."""
