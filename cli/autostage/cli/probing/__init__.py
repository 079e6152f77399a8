"""Measures the links between ranks for `autostage probe`, on this machine or with pods in a cluster."""
