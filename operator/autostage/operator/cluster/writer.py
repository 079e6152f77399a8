"""Carries out a `Decision`."""

import logging

from autostage.operator.cluster.cache import Cache
from autostage.operator.cluster.client import FAILURES, JOBS, ApiError, Client, Kind
from autostage.operator.job import Job
from autostage.operator.lifecycle.decision import Decision, Deletion, Event
from autostage.operator.objects import Key, Object, dig, is_deleted, key_of, name_of

logger = logging.getLogger(__name__)

_NOT_ABOUT_THE_OBJECT = (401, 429, 503, 504)
_MAX_REMEMBERED = 10_000


class Refused(Exception):
    """The API server will not make one of a job's objects."""

    def __init__(self, item: Object, error: ApiError) -> None:
        super().__init__(item, error)
        self.invalid = error.code in (400, 413, 422)
        self.item = item
        self.kind = item["kind"]
        self.message = f"the cluster refused {self.kind} {name_of(item)}: {error.message}"


class Writer:
    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._cache = cache
        self._just_made: dict[tuple[str, Kind, Key], None] = {}
        """Of kinds that are not watched. The first attempt need not make the trace's objects again."""

    async def carry_out(self, job: Job, decision: Decision) -> None:
        for item in decision.create:
            await self._ensure(job, item, decision.tracing)
        if decision.status != job.status:
            status = decision.status.model_dump(mode="json", exclude_none=True)
            # This names the version that was read, so a decision about an outdated job stops here.
            body = {**job.raw, "status": status}
            self._cache.put(await self._client.request("PUT", f"{JOBS.path(*job.key)}/status", body))
        for event in decision.events:
            await self._post(job, event, decision)
        for deletion in decision.delete:
            await self._delete(deletion)

    async def _ensure(self, job: Job, item: Object, for_trace: bool) -> None:
        kind, key = Kind.of(item), key_of(item)
        store = self._cache.stores.get(kind)
        if store and job.owns(store.get(key) or {}):
            return
        if (job.uid, kind, key) in self._just_made:
            del self._just_made[job.uid, kind, key]
            return
        try:
            self._cache.put(await self._client.create(item))
            if store is None and for_trace:
                self._just_made[job.uid, kind, key] = None
                if len(self._just_made) > _MAX_REMEMBERED:
                    del self._just_made[next(iter(self._just_made))]
        except ApiError as error:
            if error.code in _NOT_ABOUT_THE_OBJECT:
                raise
            # Under a full quota, an object that exists already gives 403.
            existing = await self._client.get(kind, key) if error.code in (403, 409) else None
            if existing is None or not job.owns(existing):
                raise Refused(item, error) from error
            self._cache.put(existing)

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
        try:
            answer = await self._client.request("DELETE", kind.path(*key_of(item)), options)
        except ApiError as error:
            if error.code != 404:
                raise
            answer = {}
        if is_deleted(answer) and dig(answer, "metadata", "deletionGracePeriodSeconds"):
            self._cache.put(answer)
        elif not dig(answer, "metadata", "finalizers"):
            self._cache.stores[kind].drop(item)

    async def _post(self, job: Job, event: Event, decision: Decision) -> None:
        logger.info("%s/%s: %s: %r", *job.key, event.reason, event.message)
        time = decision.timestamp.isoformat()
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{job.prefix}-", "namespace": job.namespace},
            "involvedObject": {**job.reference, "namespace": job.namespace},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "autostage"},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        try:
            await self._client.create(body)
        except FAILURES as error:
            # The status says the same, and the pods that are to be deleted next must not wait.
            logger.warning("%s/%s: could not post an Event: %s", *job.key, error)
