"""Defers two status writes while the work queue has a backlog, so that each merges with the job's next write.

A status write costs the API server more than any other request for a job. The two are the one that records
the traced image, and the one from Starting to Running. A restarted operator derives both from the pods again,
because the trace pod is deleted only after the image is written.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

from autostage.api.resources.status import JobStatus
from autostage.operator.core.job import Job
from autostage.operator.core.job_map import JobMap
from autostage.operator.core.objects import Key, Object, has_ended, key_of
from autostage.operator.kube.cache import Store
from autostage.operator.lifecycle.decision import Decision
from autostage.operator.lifecycle.observed_state import ObservedState

MAX_DELAY = timedelta(seconds=30)
_RECHECK = timedelta(seconds=10)
"""No event says that the backlog has gone, so a job with a deferred status is requeued this often."""


class _Deferred(NamedTuple):
    status: JobStatus
    basis: tuple[int, Object | None]
    """The generation and the stored status from which it was derived."""
    deadline: datetime


class DeferredStatuses:
    """The statuses that have been decided but not yet written."""

    def __init__(self, quotas: Store, is_backlogged: Callable[[], bool]) -> None:
        self._quotas, self._is_backlogged = quotas, is_backlogged
        self._deferred = JobMap[_Deferred]()

    def get(self, stored: Job) -> JobStatus | None:
        """Returns the job's deferred status, unless its spec or its stored status has changed since."""
        deferred = self._deferred.get(stored)
        return deferred.status if deferred and deferred.basis == _basis(stored) else None

    def defer(self, stored: Job, observed: ObservedState, decision: Decision) -> bool:
        """Returns whether the decision is deferred. If so, the caller must apply no part of it."""
        earlier = self._deferred.get(stored)
        deadline = earlier.deadline if earlier else observed.now + MAX_DELAY
        if (
            observed.now >= deadline
            or not self._is_backlogged()
            or any((decision.create, decision.discard, decision.events, decision.untrack, observed.verdict))
            or not (
                _only_enters_running(stored, decision) or self._only_records_image(stored, observed, decision)
            )
        ):
            return False
        self._deferred.set(stored, _Deferred(decision.status, _basis(stored), deadline))
        decision.requeue_at(min(deadline, observed.now + _RECHECK))
        return True

    def forget(self, key: Key) -> None:
        self._deferred.forget(key)

    def _only_records_image(self, stored: Job, observed: ObservedState, decision: Decision) -> bool:
        before, after = stored.status, decision.status
        pod = observed.pod(stored.trace_pod_name)
        if not (decision.wants_devices and pod and [one.item for one in decision.delete] == [pod]):
            return False
        if not (before.applied and before.applied.image is None and after.applied and after.applied.image):
            return False
        applied = after.applied.model_copy(update={"image": None})
        rest_is_same = after.model_copy(update={"applied": applied}) == before
        return rest_is_same and not self._blocks_stage_pods(pod, observed)

    def _blocks_stage_pods(self, trace_pod: Object, observed: ObservedState) -> bool:
        """Whether keeping the trace pod would take up quota, cores or a volume that the stage pods need."""
        job = observed.job
        if any(key_of(quota)[0] == job.namespace for quota in self._quotas.all()):
            return True  # A quota may count even a pod that has ended.
        # The tracer exits once it has reported, but a sidecar holds the pod's requests until it is deleted.
        has_sidecars = len(trace_pod["spec"]["containers"]) > 1
        competes = job.spec.devices.type == "cpu" or any(claim.single_node for claim in observed.claims or ())
        return (has_sidecars or competes) and not has_ended(trace_pod)


def _basis(stored: Job) -> tuple[int, Object | None]:
    return stored.raw["metadata"]["generation"], stored.raw.get("status")


def _only_enters_running(stored: Job, decision: Decision) -> bool:
    before, after = stored.status, decision.status
    if (before.phase, after.phase) != ("Starting", "Running") or decision.delete:
        return False
    shown = {"phase": before.phase, "message": before.message, "conditions": before.conditions}
    others = [[one for one in status.conditions if one.type != "Running"] for status in (before, after)]
    return others[0] == others[1] and after.model_copy(update=shown) == before
