"""Descriptions of a cluster's nodes, GPUs and links."""
