"""Holds the workloads, moves them between their states, and runs their slow work outside the cycle."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from autostage.operator.admission.workloads.states import (
    TRANSITIONS,
    Assumed,
    Pending,
    Rejected,
    Running,
    State,
    Stopping,
)
from autostage.operator.admission.workloads.workload import CycleError, Workload
from autostage.operator.core import metrics
from autostage.operator.core.objects import Key
from autostage.operator.core.verdicts import Grant, Interruption, Obstacle
from autostage.operator.kube.client import FAILURES
from autostage.operator.kube.graphs import GraphGone

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _INTERNAL_ERROR_SECONDS = 5, 60
_DEBOUNCE_SECONDS = 2
"""A new reason for waiting must last this long to be shown, or each release would rewrite many jobs."""


class WorkloadStore:
    """All workloads by job. Only its methods change a state, so the controller hears of every verdict."""

    def __init__(self, notify: Callable[[Key], None], clock: Callable[[], float]) -> None:
        self.workloads: dict[Key, Workload] = {}
        self.changed = asyncio.Event()
        """Set to ask for another cycle."""
        self.tasks: set[asyncio.Task[None]] = set()
        self.evicted_orphans: set[Key] = set()
        """Deleted jobs whose remaining pods are to be evicted."""
        self.clock, self._notify = clock, notify

    def keep_waiting(self, workload: Workload, obstacle: Obstacle) -> None:
        """Records why a pending workload has no devices, or rejects it if the obstacle is final."""
        state, now = workload.state, self.clock()
        if not (isinstance(state, Pending) and workload.request.ready):
            return
        if obstacle.final:
            self.reject(workload, obstacle)
            return
        if state.next_obstacle is None or state.next_obstacle[0] != obstacle:
            state.next_obstacle = obstacle, now
        if state.verdict == obstacle:
            state.next_obstacle = None
        elif state.verdict is None or now >= state.next_obstacle[1] + _DEBOUNCE_SECONDS:
            state.verdict, state.next_obstacle = obstacle, None
            self._notify(workload.job.key)

    def reject(self, workload: Workload, obstacle: Obstacle) -> None:
        self._move(workload, Rejected(obstacle))

    def assume(self, workload: Workload, grant: Grant) -> None:
        self._move(workload, Assumed(grant))
        workload.slot_reservation = None

    def interrupt(self, workload: Workload, why: Interruption, preferred: Mapping[str, int] | None) -> None:
        """`preferred` are the devices on each node that its next attempt should have."""
        self._move(workload, Stopping(why))
        workload.preferred = None if preferred is None else dict(preferred)
        self.changed.set()

    def reset(self, workload: Workload) -> None:
        """Starts afresh in the state that the job's status shows. A curve's estimate may run on."""
        workload.cancel_tasks(keep=workload.estimate.task)
        workload.state = Running() if workload.request.admitted else Pending()
        workload.error = None
        self.changed.set()

    def evict_orphans(self, job: Key) -> None:
        self.evicted_orphans.add(job)
        self._notify(job)

    def spawn(self, workload: Workload, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs slow work in a task. Its end triggers a cycle, and its exception is the workload's error."""

        def ended(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            workload.tasks.discard(task)
            self.changed.set()
            if not task.cancelled() and (error := task.exception()):
                self.record_error(workload, error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        self.tasks.add(task)
        workload.tasks.add(task)
        return task

    def record_error(self, workload: Workload, error: BaseException) -> None:
        """Sets the workload aside for a while, so that one odd job does not keep others from starting."""
        if isinstance(error, (GraphGone, *FAILURES)):
            logger.warning("%s/%s: admission will try again after %r", *workload.job.key, error)
            workload.estimate.retry_at = min(workload.estimate.retry_at, self.clock() + _RETRY_SECONDS)
            obstacle = Obstacle("Refused", f"its graph could not be read: {error!r:.300}")
            seconds = _RETRY_SECONDS
        else:
            logger.error("%s/%s: admission failed", *workload.job.key, exc_info=error)
            obstacle = Obstacle("InternalError", f"admission failed with {error!r:.300}")
            seconds = _INTERNAL_ERROR_SECONDS
        metrics.RECONCILE_ERRORS.inc()
        is_new = workload.error is None or workload.error.obstacle != obstacle
        workload.error = CycleError(obstacle, self.clock() + seconds)
        if is_new:
            self.changed.set()
            self._notify(workload.job.key)

    def _move(self, workload: Workload, state: State) -> None:
        before, after = type(workload.state), type(state)
        if (before, after) not in TRANSITIONS:
            raise RuntimeError(f"a workload cannot go from {before.__name__} to {after.__name__}")
        workload.state = state
        self._notify(workload.job.key)
