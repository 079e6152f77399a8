"""The sizes at which the API server has refused a job's pods. The job runs smaller, and later tries again.

This is in memory only, so a restarted operator asks again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autostage.operator.accounting.allocation import SizeOption
from autostage.operator.core.backoff import retry_delay
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
from autostage.operator.core.verdicts import Obstacle

_KEPT_SECONDS = 300


@dataclass
class _SizeLimit:
    obstacle: Obstacle
    devices: float = math.inf
    until: float = 0
    rounds: int = 0
    """How often no smaller size was left, which sets the back-off."""
    is_pausing: bool = False


class SizeLimits(JobMap[_SizeLimit]):
    """For each job, the smallest size that was refused lately."""

    def refuse(self, job: Job, devices: int, obstacle: Obstacle, now: float) -> None:
        """Rules out that size and all above it for a while. With 0 devices the job only pauses."""
        limit = self.setdefault(job, _SizeLimit(obstacle))
        limit.devices = min(devices, limit.devices if now < limit.until else math.inf)
        limit.obstacle, limit.until, limit.is_pausing = obstacle, now + _KEPT_SECONDS, False

    def below(
        self, job: Job, options: Sequence[SizeOption], now: float, held: int = 0
    ) -> Sequence[SizeOption]:
        """Returns the options under the limit, and those up to the `held` devices that it has now.

        If none is left, the limit expires after a back-off.
        """
        limit = self.get(job)
        if limit is None or now >= limit.until:
            return options
        left = [option for option in options if option.devices < limit.devices or option.devices <= held]
        if not (left or held or limit.is_pausing):
            limit.rounds += 1
            limit.until, limit.is_pausing = now + retry_delay(limit.rounds).total_seconds(), True
        return left

    def obstacle(self, job: Job) -> Obstacle:
        limit = self.get(job)
        assert limit
        return limit.obstacle

    def record_start(self, job: Job) -> None:
        if limit := self.get(job):
            limit.rounds = 0
