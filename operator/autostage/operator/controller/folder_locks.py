"""Lets only one job at a time use an output folder.

The locks are recorded in the jobs' status and on their pods, so a restarted operator finds them again.
"""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import PurePosixPath

from autostage.api.resources.status import TERMINAL_PHASES, OutputPlace
from autostage.operator.controller.mounts import POLL_INTERVAL
from autostage.operator.core.job import OUTPUT_ANNOTATION, Job
from autostage.operator.core.objects import Key, Object, dig, has_ended, key_of, owner_key
from autostage.operator.core.verdicts import Obstacle
from autostage.operator.kube.cache import Cache
from autostage.operator.lifecycle.cleanup import DEAD_NODE_PATIENCE
from autostage.operator.nodes.claims import Claim

_ABOVE = "/"
"""The prefix of a shared lock on a parent of the job's folder. Other jobs may write beside it, not to it."""
_DEEPEST = 16


def _locks(storage: str, *path: str) -> list[str]:
    """Returns an exclusive lock on the folder, and a shared lock on each of its parents."""
    folder = PurePosixPath(posixpath.normpath("/".join(("", ".", *path))))
    own, *above = (
        hashlib.sha256(f"{storage}:{one}".encode()).hexdigest()[:20]
        for one in (folder, *folder.parents[-_DEEPEST:])
    )
    return [own, *(_ABOVE + lock for lock in above)]


def _conflicting(locks: Sequence[str]) -> set[str]:
    return {lock.removeprefix(_ABOVE) for lock in locks} | {_ABOVE + lock for lock in locks}


def _locks_on(place: OutputPlace, claim: Claim) -> list[str]:
    shared = _locks(*claim.export, place.path) if claim.export else []
    return [*_locks(f"{claim.namespace}/{claim.name}", place.path), *shared]


def _held_by_job(job: Object) -> Sequence[str]:
    status, claim = job.get("status") or {}, dig(job, "spec", "output", "claimName")
    if status.get("phase") in TERMINAL_PHASES:
        return ()
    locks: Sequence[str] = dig(status, "applied", "output", "locks") or ()
    if not locks and status.get("attempt") and claim:  # The previous release recorded no locks.
        namespace, name = key_of(job)
        return _locks(f"{namespace}/{claim}", dig(job, "spec", "output", "path") or name)
    return locks


def _held_by_pod(pod: Object) -> Sequence[str]:
    return () if has_ended(pod) else (dig(pod, "metadata", "annotations", OUTPUT_ANNOTATION) or "").split()


class FolderLocks:
    """An index from each lock to the jobs and pods that hold it, kept current from the cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._jobs: defaultdict[str, set[Key]] = defaultdict(set)
        self._pods: defaultdict[str, set[Key]] = defaultdict(set)
        self._taken: dict[Key, Sequence[str]] = {}
        """The locks of each job, including those that its status does not record yet."""
        cache.jobs.listeners.append(self._job_changed)
        cache.pods.listeners.append(self._pod_changed)

    def acquire(self, job: Job, claims: Sequence[Claim], now: datetime) -> list[str] | Obstacle:
        """Returns the job's locks, or why it must wait for them."""
        place = job.applied.output
        if place is None or place.locks:
            return place.locks if place and place.locks else []
        locks = _locks_on(place, next(claim for claim in claims if claim.name == place.claim_name))
        if job.key not in self._taken and (holder := self._holder(job, _conflicting(locks), now)):
            # A tenant must not learn the names of another namespace's jobs.
            who = f"job {holder[1]}" if holder[0] == job.namespace else "a job of another namespace"
            message = (
                f"{who} has folder {place.path} of claim {place.claim_name}, or one above or below it; "
                "this job waits until that one has ended, or apply it again with another output.path"
            )
            return Obstacle("OutputInUse", message, until=now + POLL_INTERVAL)
        self._set(job.key, locks)
        return locks

    def _holder(self, job: Job, locks: set[str], now: datetime) -> Key | None:
        holders = {key for lock in locks for key in self._jobs.get(lock, ())}
        for key in {key for lock in locks for key in self._pods.get(lock, ())}:
            pod = self._cache.pods.get(key) or {}
            due = dig(pod, "metadata", "deletionTimestamp")
            if not (due and now > datetime.fromisoformat(due) + DEAD_NODE_PATIENCE):
                holders.add(owner_key(pod) or key)
        return min(holders - {job.key}, default=None)

    def _job_changed(self, old: Object | None, new: Object | None) -> None:
        key = key_of(new or old or {})
        replaced = dig(old, "metadata", "uid") != dig(new, "metadata", "uid")
        held = _held_by_job(new) if new else ()
        if held or replaced or dig(new, "status", "phase") in TERMINAL_PHASES:
            self._set(key, held)

    def _pod_changed(self, old: Object | None, new: Object | None) -> None:
        before, after = (_held_by_pod(pod) if pod else () for pod in (old, new))
        _move(self._pods, key_of(new or old or {}), before, after)

    def _set(self, job: Key, locks: Sequence[str]) -> None:
        _move(self._jobs, job, self._taken.pop(job, ()), locks)
        if locks:
            self._taken[job] = locks


def _move(holders: defaultdict[str, set[Key]], key: Key, old: Sequence[str], new: Sequence[str]) -> None:
    for lock in old:
        holders[lock].discard(key)
        if not holders[lock]:
            del holders[lock]
    for lock in new:
        holders[lock].add(key)
