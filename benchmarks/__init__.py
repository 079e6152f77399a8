"""Speed and memory targets, measured as ratios. See docs/reference/benchmarks.md."""
