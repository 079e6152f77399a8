"""From a `Training` to the `Graph` that the planner reads: what a trace pod does."""
