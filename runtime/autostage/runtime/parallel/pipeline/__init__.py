"""Runs chunks of the traced graph, in the order of passes that the plan lists.

The runtime computes no schedule: a new one goes in `autostage.placement.schedules`.
"""
