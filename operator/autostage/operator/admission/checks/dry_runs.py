"""Asks the API server what it would make of a job's pods, before any device is given or taken for them."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from autostage.api.resources.job import STAGE_LABEL
from autostage.operator.accounting.cluster_state import ClusterState
from autostage.operator.admission.workloads.mutations import Mutations, mutations_of
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, dig
from autostage.operator.core.requests import UNIT, device_requests, node_of
from autostage.operator.kube.client import FAILURES, ApiError, Client
from autostage.operator.specs.pods import sample_pod
from autostage.operator.submission.pods import submit
from autostage.operator.submission.refusals import Refused

_KEPT_SECONDS = 30
"""The jobs of a sweep have equivalent pods, so for first attempts an acceptance is reused this long."""
_SIZES = (512, 256, 128, 64, 32, 16, 12, 8, 7, 6, 5, 4, 3, 2, 1)


class DryRuns:
    """Creates pods with `dryRun`, and caches the answers for equivalent pods."""

    def __init__(self, client: Client, cluster: ClusterState, image: str, clock: Callable[[], float]) -> None:
        self._client, self._cluster, self._image, self._clock = client, cluster, image, clock
        self._accepted: dict[bytes, Mutations] = {}
        self._asking = WeakValueDictionary[bytes, asyncio.Lock]()
        self._expiry = 0.0

    def forget(self) -> None:
        """Drops the cache, after a refusal has shown that the cluster's rules changed."""
        self._accepted = {}

    async def sample(self, job: Job) -> Mutations:
        """Dry-runs the largest pod that the job could have, then smaller ones until one is accepted."""
        largest, found, refusal = self._largest_pod(job), None, None
        default = self._cluster.priorities.default_name
        named = dig(job.spec.template, "spec", "priorityClassName")
        assumed = Mutations({"priorityClassName": default} if default and not named else {})
        for devices in (largest, *(size for size in _SIZES if size < largest)):
            try:
                assumed = await self._try(job, sample_pod(job, self._image, devices))
            except Refused as refused:
                if refused.is_transient:
                    return replace(assumed, refusal=refused.message)
                if not refused.is_over_quota:
                    refusal = refusal if found else refused.message
                    continue
                found = found or devices
                if self._cluster.quotas.short_for(
                    job.namespace, [assumed.on_pod(sample_pod(job, self._image, 1))]
                ):
                    break
            else:
                found = found or devices
                break
        return replace(assumed, pod_devices=found if refusal else None, refusal=refusal)

    async def gang(self, job: Job, pods: Sequence[Object], known: Mutations) -> list[Object]:
        """Returns the pods as the API server would change them.

        Raises `Refused`, except for a ResourceQuota, which admission counts itself.
        """
        shown: dict[bytes, Mutations] = {}
        counted = []
        for pod in pods:
            if (equivalence_key := _equivalence_key(job, pod)) not in shown:
                try:
                    shown[equivalence_key] = await self._try(job, pod)
                except Refused as refused:
                    if not refused.is_over_quota:
                        raise
                    shown[equivalence_key] = known
            counted.append(shown[equivalence_key].on_pod(pod))
        return counted

    async def _try(self, job: Job, pod: Object) -> Mutations:
        if job.status.plan:
            return await self._ask(pod)
        equivalence_key = _equivalence_key(job, pod)
        async with self._asking.setdefault(equivalence_key, asyncio.Lock()):
            if self._clock() >= self._expiry:
                self._accepted, self._expiry = {}, self._clock() + _KEPT_SECONDS
            if (found := self._accepted.get(equivalence_key)) is None:
                self._accepted[equivalence_key] = found = await self._ask(pod)
        return found

    async def _ask(self, pod: Object) -> Mutations:
        try:
            return mutations_of(pod, await submit(self._client, pod, dry_run=True))
        except FAILURES as error:
            raise Refused(pod, ApiError(503, f"it did not answer: {error!r}")) from error

    def _largest_pod(self, job: Job) -> int:
        gpus, cores, _ = self._cluster.node_table.allocatable.max(axis=0, initial=0).tolist()
        most = gpus if job.spec.devices.type == "gpu" else cores * UNIT // device_requests(job.spec)["cpu"]
        return max(int(min(most, job.spec.max_devices)), 1)


def _equivalence_key(job: Job, pod: Object) -> bytes:
    """Returns a digest that is equal for pods that differ only in their names and nodes."""
    trainer, metadata = pod["spec"]["containers"][0], pod["metadata"]
    parts = [
        job.namespace,
        job.spec.template,
        job.spec.output and job.spec.output.claim_name,
        bool(node_of(pod)),
    ]
    own = [metadata["labels"].get(STAGE_LABEL), trainer["image"], trainer["resources"], trainer["env"]]
    security = [trainer["securityContext"], pod["spec"]["securityContext"]]
    return hashlib.sha256(json.dumps([parts, own, security]).encode()).digest()
