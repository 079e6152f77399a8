"""Computes one step's gradients over the ranks of a plan.

`engine.py` is the interface, and `data_parallel` and `pipeline` implement it. `tensor`, `grad_sync` and
`chunks` are the parts that they are built from.
"""
