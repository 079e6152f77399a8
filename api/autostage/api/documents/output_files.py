"""The files of an output folder that other programs read."""

PLAN_FILE = "plan.json"
GRAPH_FILE = "plan.graph.json"
"""The `Graph` that the plan indexes."""
MEASUREMENTS_FILE = "plan.measured.json"
"""The latest `Measurements` of that plan."""
PROFILE_FILE = "profile.json"
METRICS_FILE = "metrics.jsonl"
