"""Sums gradients over replicas: DDP and its hooks, hierarchical all-reduce, aggregators and PowerSGD."""
