"""Runnable parts of the traced graph and the weights that they read. Both engines use them."""
