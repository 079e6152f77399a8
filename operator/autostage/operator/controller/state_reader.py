"""Reads everything that a decision about one job depends on, so that `lifecycle` needs no I/O."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from autostage.api.errors import UserError
from autostage.operator.admission.loop import Admission
from autostage.operator.controller.egress import EgressDetector
from autostage.operator.controller.errors import JobErrors
from autostage.operator.controller.folder_locks import FolderLocks
from autostage.operator.controller.mounts import Mounts, find_code, find_volumes
from autostage.operator.controller.trace_slots import TraceSlots
from autostage.operator.core.job import Job
from autostage.operator.core.settings import Settings
from autostage.operator.core.verdicts import Grant, Obstacle
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import CONFIG_MAPS, Client
from autostage.operator.lifecycle.lost_nodes import lost_nodes, partitioned_nodes
from autostage.operator.lifecycle.observed_state import ObservedState
from autostage.operator.lifecycle.pod_states import has_succeeded
from autostage.operator.lifecycle.tracing import is_traced
from autostage.operator.nodes.claims import Claim, trace_nodes
from autostage.operator.specs.isolation import pod_labels


class StateReader:
    """Builds a job's `ObservedState` from the cache, the API server and admission.

    It also acquires the job's folder lock and trace slot, since the decision depends on whether it got them.
    """

    def __init__(
        self,
        client: Client,
        cache: Cache,
        admission: Admission,
        trace_slots: TraceSlots,
        errors: JobErrors,
        settings: Settings,
        clock: Callable[[], float],
    ) -> None:
        self._client, self._cache, self._admission = client, cache, admission
        self._trace_slots, self._settings, self._clock = trace_slots, settings, clock
        self._errors = errors
        self._folders = FolderLocks(cache)
        self._egress = EgressDetector(client, settings.egress_rules == "Always", clock)

    async def read(self, job: Job) -> ObservedState:
        cache, now = self._cache, datetime.fromtimestamp(self._clock(), UTC)
        usable = _is_usable(job)
        active = usable and not job.spec.suspend
        own = [item for item in cache.config_maps.children_of(job.key) if job.owns(item)]
        code = await find_code(self._client, job, own, now) if usable else Mounts()
        volumes = await self._volumes(job, now) if active and not code.missing else Mounts()
        missing, locks = code.missing or volumes.missing, None
        if active and not missing:
            taken = self._folders.acquire(job, volumes.claims, now)
            missing, locks = (taken, None) if isinstance(taken, Obstacle) else (None, taken)
        pods = cache.pods.children_of(job.key)
        # A pod's exit can be seen before the report that it wrote first, since they are on two watches.
        reported = not job.status.finished and any(has_succeeded(pod) and job.owns(pod) for pod in pods)
        if reported and (report := await self._client.get(CONFIG_MAPS, (job.namespace, job.report_name))):
            cache.put(report)
        lost = lost_nodes(pods, cache.nodes)
        observed = ObservedState(
            job,
            now,
            self._settings,
            pods=pods,
            config_maps=[item for item in cache.config_maps.children_of(job.key) if job.owns(item)],
            missing=missing,
            claims=None if missing else volumes.claims,
            to_create=[*code.to_create, *volumes.to_create],
            locks=locks,
            refusal=self._errors.refusal(job),
            cleanup_denial=self._errors.cleanup_denial(job),
            verdict=self._admission.verdict(job),
            admission_error=self._admission.error(job),
            lost_nodes=lost,
            partitioned_nodes=partitioned_nodes(lost, cache.nodes, now),
        )
        has_place = active and bool(job.applied.output or job.applied.discards_output)
        if has_place and not missing and not job.status.holds("Admitted"):
            observed = await self._for_new_pods(observed, volumes.claims)
        return observed

    async def _for_new_pods(self, observed: ObservedState, claims: Sequence[Claim]) -> ObservedState:
        """Adds what is needed only to create pods: a trace slot, the trace pod's nodes and egress rules."""
        job, cache, makes_pods = observed.job, self._cache, isinstance(observed.verdict, Grant)
        if not is_traced(observed):
            exists = observed.pod(job.trace_pod_name) is not None
            may_trace = self._trace_slots.acquire(job.key, force=exists)
            makes_pods = may_trace and not exists
            nodes = (
                trace_nodes(job.spec, claims, cache.nodes.all(), cache.pods.all())
                if claims and makes_pods
                else ()
            )
            observed = replace(
                observed, may_trace=may_trace, trace_nodes=nodes, in_queue=bool(cache.queues.all())
            )
        if makes_pods and self._settings.network_policies:
            observed = replace(
                observed, api_server=await self._egress.api_server(job.namespace, pod_labels(job))
            )
        return observed

    async def _volumes(self, job: Job, now: datetime) -> Mounts:
        """Looks up the job's volumes. For a running job that is done again only before an interruption."""
        known = self._admission.last_request(job)
        if known and known.admitted and known.claims is not None and self._admission.verdict(job) is None:
            return Mounts(known.claims)
        return await find_volumes(self._client, job, now)


def _is_usable(job: Job) -> bool:
    """Whether the job is unfinished and its spec is valid."""
    try:
        return not job.status.finished and job.spec is not None
    except UserError:
        return False
