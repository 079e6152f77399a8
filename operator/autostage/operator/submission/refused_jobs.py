"""The jobs that had an object refused. It is kept in memory only: a restarted operator just tries again."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.operator.core.backoff import retry_delay
from autostage.operator.core.job import Job
from autostage.operator.core.per_job import PerJob
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.submission.refusals import Refused

_PATIENCE = timedelta(seconds=20)
"""With passing errors. A gang that is partly made holds its devices meanwhile."""


@dataclass
class _Record:
    since: datetime
    obstacle: Obstacle | None = None


class RefusedJobs(PerJob[_Record]):
    def obstacle(self, job: Job) -> Obstacle | None:
        record = self.get(job)
        return record.obstacle if record else None

    def note(self, job: Job, refused: Refused, now: datetime) -> Obstacle | None:
        """None if the same should just be tried again."""
        record = self.setdefault(job, _Record(now))
        if refused.is_passing and now < record.since + _PATIENCE:
            return None
        tries = record.obstacle.tries + 1 if record.obstacle else 1
        until = now + retry_delay(tries)
        if is_aggregator(refused.item):
            message = f"{refused.message}; the job goes on with all-reduce"
            record.obstacle = Obstacle(AGGREGATOR_LOST, message, until=until, tries=tries)
        else:
            record.obstacle = obstacle_for(job, refused, until, tries)
        return record.obstacle


def obstacle_for(job: Job, refused: Refused, until: datetime | None = None, tries: int = 1) -> Obstacle:
    """Policies and quotas change. So does what makes a pod invalid, if the job has had valid ones."""
    if refused.is_invalid and job.status.plan is None:
        return Obstacle(
            "InvalidTemplate" if refused.kind == "Pod" else "Refused", refused.message, final=True
        )
    return Obstacle("Refused", refused.message, until=until, tries=tries)
