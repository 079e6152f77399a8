"""Puts off two writes of a job's status while jobs wait in line, so that each joins the one that follows.

One records the traced image, and the other says that the pods run. A restarted operator reads both off the
pods again, since the trace pod is deleted only after the write.
"""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from autostage.api.resources.status import JobStatus
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Key, Object, has_ended, key_of
from autostage.operator.core.per_job import PerJob
from autostage.operator.kube.cache import Store
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observation import Observation
from autostage.operator.nodes.claims import Claim

LONGEST = timedelta(seconds=30)
_RECHECK = timedelta(seconds=10)
"""Nothing tells a job that the backlog has gone."""


class _Unwritten(NamedTuple):
    status: JobStatus
    stored: Object | None
    """The status that it follows from."""
    due: datetime


class Postponements:
    def __init__(self, quotas: Store, is_backlogged: Callable[[], bool]) -> None:
        self._quotas, self._is_backlogged = quotas, is_backlogged
        self._unwritten = PerJob[_Unwritten]()

    def current(self, job: Job) -> Job:
        """With the status that is yet to be written."""
        unwritten = self._unwritten.get(job)
        follows = unwritten and unwritten.stored == job.raw.get("status")
        return job.with_status(unwritten.status) if unwritten and follows else job

    def put_off(
        self, stored: Job, seen: Observation, claims: Sequence[Claim] | None, decision: Decision
    ) -> bool:
        """If so, nothing of the decision is to be carried out, and the job is looked at again in time."""
        earlier = self._unwritten.get(stored)
        due = earlier.due if earlier else seen.now + LONGEST
        if (
            seen.now >= due
            or not self._is_backlogged()
            or any((decision.create, decision.discard, decision.events, decision.untrack, seen.verdict))
            or not (_only_runs(stored.status, decision) or self._only_traced(stored, seen, claims, decision))
        ):
            return False
        self.forget(stored.key)
        self._unwritten.setdefault(stored, _Unwritten(decision.status, stored.raw.get("status"), due))
        decision.reached(min(due, seen.now + _RECHECK))
        return True

    def forget(self, key: Key) -> None:
        self._unwritten.forget(key)

    def _only_traced(
        self, stored: Job, seen: Observation, claims: Sequence[Claim] | None, decision: Decision
    ) -> bool:
        before, after = stored.status, decision.status
        pod = seen.pod(stored.trace_pod_name)
        if not (decision.wants_devices and pod and [one.item for one in decision.delete] == [pod]):
            return False
        if not (before.applied and before.applied.image is None and after.applied and after.applied.image):
            return False
        applied = after.applied.model_copy(update={"image": None})
        is_alone = after.model_copy(update={"applied": applied}) == before
        return is_alone and not self._is_in_the_way(pod, stored, claims or ())

    def _is_in_the_way(self, trace_pod: Object, job: Job, claims: Sequence[Claim]) -> bool:
        """Whether it holds what the stage pods need. A quota may count even a pod that has ended."""
        if any(key_of(quota)[0] == job.namespace for quota in self._quotas.all()):
            return True
        competes = job.spec.devices.type == "cpu" or any(claim.single_node for claim in claims)
        return competes and not has_ended(trace_pod)


def _only_runs(before: JobStatus, decision: Decision) -> bool:
    after = decision.status
    if (before.phase, after.phase) != ("Starting", "Running") or decision.delete:
        return False
    shown = {"phase": before.phase, "message": before.message, "conditions": before.conditions}
    others = [[one for one in status.conditions if one.type != "Running"] for status in (before, after)]
    return others[0] == others[1] and after.model_copy(update=shown) == before
