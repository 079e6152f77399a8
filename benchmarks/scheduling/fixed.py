"""The baseline: gangs of a fixed size, oldest first, with EASY backfill. It shares no code with admission.

It knows each job's time exactly, has no quotas to respect, and is never slowed by scattered GPUs.
"""

import heapq
import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import mean

from benchmarks.scheduling.speeds import GPUS, Model
from benchmarks.scheduling.workload import START_SECONDS, Job

Sizes = Mapping[Model, int]


def completion_seconds(jobs: Sequence[Job], sizes: Sizes) -> list[float]:
    coming, waiting, running, times = deque(jobs), list[Job](), list[tuple[float, int]](), []
    free = GPUS
    while coming or running:
        now = min(coming[0].arrival if coming else math.inf, running[0][0] if running else math.inf)
        while running and running[0][0] <= now:
            free += heapq.heappop(running)[1]
        while coming and coming[0].arrival <= now:
            waiting.append(coming.popleft())
        reserved_at, spare = None, 0
        for job in list(waiting):
            size = sizes[job.model]
            end = now + START_SECONDS + job.steps * job.model.packed[size]
            if size <= free and (reserved_at is None or end <= reserved_at or size <= spare):
                spare -= size * (reserved_at is not None and end > reserved_at)
                free -= size
                waiting.remove(job)
                heapq.heappush(running, (end, size))
                times.append(end - job.arrival)
            elif reserved_at is None:
                spare = free - size
                for reserved_at, freed in sorted(running):  # noqa: B007
                    if (spare := spare + freed) >= 0:
                        break
    return times


def best_sizes(jobs: Sequence[Job]) -> Sizes:
    """In hindsight, for this very workload: the best common size, then each model's in turn."""
    models = list(dict.fromkeys(job.model for job in jobs))

    def score(sizes: Sizes) -> float:
        return mean(completion_seconds(jobs, sizes))

    common = {size for model in models for size in model.packed}
    alike = (
        {m: max(s for s in m.packed if s <= max(most, min(m.packed))) for m in models}
        for most in sorted(common)
    )
    best, before = min(alike, key=score), None
    while best != before:
        before = best
        for model in models:
            best = min((best, *(best | {model: size} for size in model.packed)), key=score)
    return best
