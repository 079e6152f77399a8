"""The searches that `parallelism.placer` chooses between.

To add one, implement `interface.Placer` and list it in `planner.PLACERS`.
"""
