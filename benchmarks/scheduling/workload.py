"""Jobs of four teams, arriving at random. It was fixed before any result was seen."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.scheduling.speeds import GPUS, Model

TEAMS = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}
"""Each one's part of the jobs. All have the same guarantee."""
START_SECONDS, STOP_SECONDS = 60, 30
"""An attempt holds its GPUs this long before its first step, and after its last if it is interrupted."""

_MEDIAN_GPU_SECONDS, _SPREAD, _MOST_GPU_SECONDS = 4 * 3600, 1.5, 400 * 3600


class Job(NamedTuple):
    """A job of the simulated workload. `arrival` is in seconds."""

    number: int
    team: str
    model: Model
    arrival: float
    steps: float


def workload(models: Sequence[Model], jobs: int, load: float, seed: int) -> list[Job]:
    """`load` is the part of the cluster that the jobs would take, each at its most efficient size."""
    rng = random.Random(seed)
    work = [min(_MEDIAN_GPU_SECONDS * rng.lognormvariate(0, _SPREAD), _MOST_GPU_SECONDS) for _ in range(jobs)]
    arrivals = sorted(rng.uniform(0, sum(work) / (GPUS * load)) for _ in work)
    teams, kinds = rng.choices(list(TEAMS), list(TEAMS.values()), k=jobs), rng.choices(models, k=jobs)
    return [
        Job(number, team, model, arrival, seconds / model.least_gpu_seconds)
        for number, (team, model, arrival, seconds) in enumerate(
            zip(teams, kinds, arrivals, work, strict=True)
        )
    ]
