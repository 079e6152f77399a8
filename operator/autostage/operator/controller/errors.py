"""Classifies the errors that the operator meets on a job, and remembers those that the next reconcile needs.

`lifecycle/errors.py` decides how the job's status shows them. Nothing here is stored: a restarted operator
tries again, and meets the error again.
"""

import logging
from dataclasses import dataclass
from datetime import datetime, timedelta

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.operator.core import metrics
from autostage.operator.core.backoff import retry_delay
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
from autostage.operator.core.objects import Key
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.kube.client import FAILURES, ApiError
from autostage.operator.nodes.slots import is_aggregator
from autostage.operator.submission.refusals import Refused, obstacle_for

logger = logging.getLogger(__name__)

_DENIAL_CODES = (400, 403, 422)
_TRANSIENT_PATIENCE = timedelta(seconds=20)
"""How long a transient error is simply retried. A gang that is partly created holds its devices meanwhile."""


class CleanupFailed(Exception):
    """The job's status is written, but deleting one of its objects or removing a finalizer failed."""


@dataclass
class _RefusedCreate:
    since: datetime
    obstacle: Obstacle | None = None


class JobErrors:
    """The writes that the API server last refused for each job: creating an object, or cleaning up."""

    def __init__(self) -> None:
        self._creates, self._cleanups = JobMap[_RefusedCreate](), JobMap[str]()

    def refusal(self, job: Job) -> Obstacle | None:
        record = self._creates.get(job)
        return record.obstacle if record else None

    def cleanup_denial(self, job: Job) -> str | None:
        return self._cleanups.get(job)

    def record_refusal(self, job: Job, refused: Refused, now: datetime) -> Obstacle | None:
        """Returns what the job now waits for, or None if the same request should simply be retried."""
        record = self._creates.setdefault(job, _RefusedCreate(now))
        if refused.is_transient and now < record.since + _TRANSIENT_PATIENCE:
            return None
        tries = record.obstacle.tries + 1 if record.obstacle else 1
        until = now + retry_delay(tries)
        if is_aggregator(refused.item):
            message = f"{refused.message}; the job goes on with all-reduce"
            record.obstacle = Obstacle(AGGREGATOR_LOST, message, until=until, tries=tries)
        else:
            record.obstacle = obstacle_for(job, refused, until, tries)
        return record.obstacle

    def clear_refusal(self, job: Job) -> None:
        self._creates.forget(job.key)

    def record_cleanup(self, job: Job, error: ApiError | None) -> None:
        """Only a denial is kept, since other errors pass without anyone's help."""
        if error and error.code in _DENIAL_CODES:
            self._cleanups.set(job, error.message)
        else:
            self._cleanups.forget(job.key)

    def forget(self, key: Key) -> None:
        self._creates.forget(key)
        self._cleanups.forget(key)


def log_error(key: Key, error: Exception) -> Obstacle | None:
    """Logs and counts the error that ended a reconcile. Returns what the job should show, if anything."""
    if isinstance(error, CleanupFailed):
        logger.warning("%s/%s: cleaning up will be repeated after %r", *key, error.__cause__)
        return None
    code = error.code if isinstance(error, ApiError) else None
    if code in (404, 409):  # The cache was out of date.
        return None
    metrics.RECONCILE_ERRORS.inc()
    if not isinstance(error, FAILURES):
        logger.error("%s/%s: reconciling failed", *key, exc_info=error)
        message = f"the operator failed on this job with {error!r:.300}; its log has the traceback"
        return Obstacle("InternalError", message)
    logger.warning("%s/%s: reconciling failed, and will be repeated: %r", *key, error)
    if code not in _DENIAL_CODES:  # The API server is unwell, and would not take a status either.
        return None
    return Obstacle("Refused", f"the cluster refused a request of the operator: {error}")
