"""Applies a `Decision` to the cluster."""

from collections.abc import Sequence
from functools import partial

from autostage.operator.core.job import Job
from autostage.operator.core.objects import FINALIZER, Key, Object, dig, is_deleted, key_of, pick
from autostage.operator.kube.cache import Cache
from autostage.operator.kube.client import CLAIMS, JOBS, PODS, POLICIES, ApiError, Client, Kind
from autostage.operator.kube.events import post_event
from autostage.operator.lifecycle.decision import Decision, Deletion
from autostage.operator.submission.pods import submit
from autostage.operator.submission.refusals import Refused

_MAX_REMEMBERED = 10_000


class OutdatedDefinition(Exception):
    """The installed CRD is older than the operator, so the API server drops fields of the status."""


class DecisionWriter:
    """Sends a decision's requests in order, and puts the answers into the cache."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._just_created: dict[tuple[str, Kind, Key], int] = {}
        """Hashes of uncached objects that were created for a trace, which the first attempt can skip."""

    async def apply(self, job: Job, decision: Decision) -> ApiError | None:
        """Returns the first error in cleaning up. Raises `Refused` if an object cannot be created."""
        for item in decision.create:
            await self._ensure(job, item, decision.tracing)
        for kind, name in decision.discard:
            await self._request_unless_gone("DELETE", kind.path(job.namespace, name))
        if decision.status != job.status:
            stored = await self.put_status(
                job.raw, decision.status.model_dump(mode="json", exclude_none=True)
            )
            if decision.status.applied and "applied" not in stored:
                raise OutdatedDefinition("the CRDs are of an earlier release; apply this one's crds/")
        for event in decision.events:
            subject = {**job.reference, "namespace": job.namespace}
            await post_event(self._client, subject, event, decision.timestamp)
        return await self.clean_up(decision.untrack, decision.delete)

    async def clean_up(self, untrack: Sequence[Object], delete: Sequence[Deletion]) -> ApiError | None:
        """Removes finalizers and deletes objects, and returns the first error.

        An error stops none of the other calls, since any of them may free devices.
        """
        calls = [
            *(partial(self._untrack, pod) for pod in untrack),
            *(partial(self._delete, one) for one in delete),
        ]
        errors = []
        for call in calls:
            try:
                await call()
            except ApiError as error:
                errors.append(error)
        return next(iter(errors), None)

    async def put_status(self, job: Object, status: Object) -> Object:
        """Writes the status at the resourceVersion that was read, so a stale decision fails with 409."""
        metadata = pick(job["metadata"], "namespace", "name", "uid", "resourceVersion")
        body = pick(job, "apiVersion", "kind") | {"metadata": metadata, "status": status}
        answer = await self._client.request("PUT", f"{JOBS.path(*key_of(job))}/status", body)
        self._cache.put(answer)
        return answer["status"]

    async def _untrack(self, pod: Object) -> None:
        metadata = {"uid": pod["metadata"]["uid"], "$deleteFromPrimitiveList/finalizers": [FINALIZER]}
        try:
            self._cache.put(await self._client.patch(PODS, key_of(pod), {"metadata": metadata}))
        except ApiError as error:
            if error.code != 404:
                raise

    async def _delete(self, deletion: Deletion) -> None:
        item, kind = deletion.item, Kind.of(deletion.item)
        options: Object = {
            "preconditions": {"uid": item["metadata"]["uid"]},
            "propagationPolicy": "Background",
        }
        if kind == JOBS:
            # An edit may have extended the job's time to live.
            current = self._cache.jobs.get(key_of(item)) or item
            if current["metadata"]["generation"] != item["metadata"]["generation"]:
                return
            options["preconditions"]["resourceVersion"] = current["metadata"]["resourceVersion"]
        if deletion.grace_seconds is not None:
            options["gracePeriodSeconds"] = deletion.grace_seconds
        answer = await self._request_unless_gone("DELETE", kind.path(*key_of(item)), options)
        left = dig(answer, "metadata") or {}
        if is_deleted(answer) and (left.get("deletionGracePeriodSeconds") or left.get("finalizers")):
            self._cache.put(answer)
        else:
            # The answer may be the object's last version, the object without one, or a Status.
            self._cache.stores[kind].drop(answer if left.get("uid") and left.get("resourceVersion") else item)

    async def _request_unless_gone(self, method: str, path: str, body: Object | None = None) -> Object:
        try:
            return await self._client.request(method, path, body)
        except ApiError as error:
            if error.code != 404:
                raise
            return {}

    async def _ensure(self, job: Job, item: Object, for_trace: bool) -> None:
        """Creates the object unless the job already has it."""
        kind, key = Kind.of(item), key_of(item)
        store = self._cache.stores.get(kind)
        if store and job.owns(store.get(key) or {}):
            return
        if store is None and self._just_created.pop((job.uid, kind, key), None) == hash(repr(item)):
            return
        try:
            self._cache.put(await self._create(item))
        except Refused as refused:
            await self._adopt(job, item, refused)
        if store is None and for_trace:
            self._just_created[job.uid, kind, key] = hash(repr(item))
            if len(self._just_created) > _MAX_REMEMBERED:
                del self._just_created[next(iter(self._just_created))]

    async def _create(self, item: Object) -> Object:
        if Kind.of(item) == PODS:
            return await submit(self._client, item)
        try:
            return await self._client.create(item)
        except ApiError as error:
            raise Refused(item, error) from error

    async def _adopt(self, job: Job, item: Object, refused: Refused) -> None:
        """Accepts an object that already exists, and otherwise raises the refusal.

        Policies and quotas are checked before the name is, so any refusal may be for an existing object.
        """
        kind, key = Kind.of(item), key_of(item)
        existing = (
            None if refused.is_transient and refused.error.code != 409 else await self._client.get(kind, key)
        )
        if existing is None or not (job.owns(existing) or kind == CLAIMS):
            raise refused
        self._cache.put(existing)
        if kind == POLICIES and existing["spec"] != item["spec"]:
            try:
                await self._client.request("PUT", kind.path(*key), existing | {"spec": item["spec"]})
            except ApiError as error:
                raise Refused(item, error) from error
