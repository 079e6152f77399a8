"""The sizes at which the API server has refused a job's pods. The job steps down, and later tries again.

This is in memory only, so a restarted operator asks again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autostage.operator.accounting.allocation import Option
from autostage.operator.core.backoff import retry_delay
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
from autostage.operator.core.verdicts import Obstacle

_KEPT_SECONDS = 300


@dataclass
class _Ceiling:
    obstacle: Obstacle
    devices: float = math.inf
    until: float = 0
    rounds: int = 0
    """Times that no smaller size was left."""
    is_pausing: bool = False


class Ceilings(JobMap[_Ceiling]):
    def refuse(self, job: Job, devices: int, obstacle: Obstacle, now: float) -> None:
        """That size and all above it. With 0 devices the job only pauses."""
        ceiling = self.setdefault(job, _Ceiling(obstacle))
        ceiling.devices = min(devices, ceiling.devices if now < ceiling.until else math.inf)
        ceiling.obstacle, ceiling.until, ceiling.is_pausing = obstacle, now + _KEPT_SECONDS, False

    def below(self, job: Job, options: Sequence[Option], now: float, held: int = 0) -> Sequence[Option]:
        """A job may always stay as large as it is, and shrink."""
        ceiling = self.get(job)
        if ceiling is None or now >= ceiling.until:
            return options
        left = [option for option in options if option.devices < ceiling.devices or option.devices <= held]
        if not (left or held or ceiling.is_pausing):
            ceiling.rounds += 1
            ceiling.until, ceiling.is_pausing = now + retry_delay(ceiling.rounds).total_seconds(), True
        return left

    def obstacle(self, job: Job) -> Obstacle:
        ceiling = self.get(job)
        assert ceiling
        return ceiling.obstacle

    def starts(self, job: Job) -> None:
        if ceiling := self.get(job):
            ceiling.rounds = 0
