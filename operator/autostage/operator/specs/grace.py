"""How long an attempt's pods get to finish their step and save it."""

import math

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.resources.job import JobSpec

SHORTEST_GRACE_SECONDS = 300
_LONGEST_SECONDS = 24 * 3600

WRITE_BYTES_PER_SECOND = 100e6
"""The speed of a modest network volume. All ranks share it, so more of them write no faster."""
_SAVES = 2
"""The final checkpoint, and one that may already be under way when the signal comes."""
_STEPS = 4
"""The step under way and the one in which the gang agrees to stop, each twice as slow as predicted."""
_EXIT_SECONDS = 60


def checkpoint_bytes(graph: Graph) -> float:
    return sum(p.size_bytes * (1 + p.trainable * graph.optimizer_state_factor) for p in graph.parameters)


def grace_seconds(spec: JobSpec, plan: Plan, size_bytes: float) -> int:
    """Returns the pods' termination grace period. It is only a limit: they end once they have saved."""
    saving = _SAVES * size_bytes / WRITE_BYTES_PER_SECOND + _STEPS * plan.step_seconds if spec.output else 0
    return math.ceil(min(max(saving + _EXIT_SECONDS, SHORTEST_GRACE_SECONDS), _LONGEST_SECONDS))
