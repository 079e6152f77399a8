"""Decides whether a batch may be split into micro-batches and over replicas without changing the result.

Samples are *coupled* if one's loss depends on another, as under BatchNorm. `proof` reads that from the graph,
`experiment` tests it on real samples, and `exchange` lets replicas make up for it.
"""
