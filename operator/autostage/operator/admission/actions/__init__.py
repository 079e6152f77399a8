"""Applies the scheduler's result: admits workloads, stops them, and reassigns aggregation slots."""
