"""Holds the planner's memory and traffic to the runtime, for real models at full size and without a GPU."""
