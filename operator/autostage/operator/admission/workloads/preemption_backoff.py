"""Keeps a job that cannot start from having others stopped again and again.

The scheduler sees neither sidecars nor all that a webhook or a registry will refuse. This is in memory only,
so a restarted operator allows each such job one more try.
"""

from dataclasses import dataclass

from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap

_FIRST_PAUSE_SECONDS, _GROWTH, _LONGEST_PAUSE_SECONDS = 300, 4, 6 * 3600


@dataclass
class _Record:
    pause_seconds: float = _FIRST_PAUSE_SECONDS
    barred_until: float = 0
    awaits_victims: bool = False
    """Others are stopping for it, and it has not been nominated yet."""


class PreemptionBackoff(JobMap[_Record]):
    """Bars a job that has preempted from doing so again, for a growing time, until it trains."""

    def may_preempt(self, job: Job, now: float) -> bool:
        record = self.get(job)
        return record is None or now >= record.barred_until

    def record_preemption(self, job: Job) -> None:
        self.setdefault(job, _Record()).awaits_victims = True

    def record_nomination(self, job: Job, now: float) -> None:
        if (record := self.get(job)) and record.awaits_victims:
            record.awaits_victims, record.barred_until = False, now + record.pause_seconds
            record.pause_seconds = min(_GROWTH * record.pause_seconds, _LONGEST_PAUSE_SECONDS)

    def record_training(self, job: Job) -> None:
        self.forget(job.key)
