"""Proves from the graph which ops keep a batch's samples apart."""
