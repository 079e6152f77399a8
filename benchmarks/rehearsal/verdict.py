"""How near a plan's predictions must come to a rehearsed rank."""

from autostage.api.documents.plan import Plan
from tests.stand_in.rehearsal import Rank, Rehearsal

_MEMORY_ABOVE, _SENT_ERROR = 0.10, 0.05
_UNCOUNTED_BYTES = 2**16
"""A rank also sends label counts and such, which no plan lists."""


def in_words(plan: Plan) -> str:
    degrees = {"stages": len(plan.stages), "replicas": plan.replicas, "context": plan.context}
    degrees |= {"tensor": plan.tensor, "expert": plan.expert}
    level = "FSDP" if plan.runs_module else plan.shard_level
    techniques = {
        plan.schedule: len(plan.stages) > 1,
        "ring": plan.context > 1 and plan.context_exchange == "ring",
        "sequence": plan.sequence,
        f"{level} over {plan.shard_ranks}": plan.sharded,
        "offload": plan.offload,
        "recomputed": any(stage.recompute for stage in plan.stages),
        f"{plan.microbatches} x {plan.sizes_in_words} samples": True,
    }
    used = [f"{name} {degree}" for name, degree in degrees.items() if degree > 1]
    return ", ".join([*used, *filter(techniques.get, techniques)])


def host_bytes(rehearsal: Rehearsal, stage: int) -> tuple[int, float]:
    """What the rehearsed ranks of its pod take together at their peaks, and their part of its request."""
    plan, peaks = rehearsal.plan, {rank.stage: rank.host_bytes for rank in rehearsal.ranks}
    pod = next(pod for pod in plan.pods if plan.dims.rank(stage) in pod.ranks)
    known = [peaks[own] for rank in pod.ranks if (own := plan.dims.position(rank).stage) in peaks]
    return sum(known), pod.memory_bytes * len(known) / len(pod.ranks)


def misses(rehearsal: Rehearsal, rank: Rank) -> list[str]:
    plan, (taken, requested) = rehearsal.plan, host_bytes(rehearsal, rank.stage)
    stage = plan.stages[rank.stage]
    holds = {
        "memory": rank.peak_bytes <= stage.peak_memory_bytes <= (1 + _MEMORY_ABOVE) * rank.peak_bytes,
        "host memory": taken <= requested,
        "bytes sent": abs(rank.sent_bytes - stage.sent_bytes)
        <= _SENT_ERROR * stage.sent_bytes + _UNCOUNTED_BYTES,
    }
    return [name for name, held in holds.items() if not held]
