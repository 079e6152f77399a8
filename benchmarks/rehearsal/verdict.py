"""How near a plan's predictions must come to a rehearsed rank."""

from autostage.api.plan import Plan
from tests.stand_in.rehearsal import Rank

_MEMORY_ABOVE, _SENT_ERROR = 0.10, 0.05
_UNCOUNTED_BYTES = 2**16
"""A rank also sends label counts and such, which no plan lists."""


def host_request_bytes(plan: Plan, stage: int) -> float:
    """A rank's even part of what its pod requests."""
    pod = next(pod for pod in plan.pods if plan.rank(stage) in pod.ranks)
    return pod.memory_bytes / len(pod.ranks)


def misses(plan: Plan, rank: Rank) -> list[str]:
    stage = plan.stages[rank.stage]
    holds = {
        "memory": rank.peak_bytes <= stage.peak_memory_bytes <= (1 + _MEMORY_ABOVE) * rank.peak_bytes,
        "host memory": rank.host_bytes <= host_request_bytes(plan, rank.stage),
        "bytes sent": abs(rank.sent_bytes - stage.sent_bytes)
        <= _SENT_ERROR * stage.sent_bytes + _UNCOUNTED_BYTES,
    }
    return [name for name, held in holds.items() if not held]
