"""Multilevel partitioning for the least highest load, where a device may hold any vertices.

No plan uses it.
"""
