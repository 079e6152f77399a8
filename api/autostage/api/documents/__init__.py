"""The versioned documents that pass between the tracer, the planner, the operator and the ranks."""
