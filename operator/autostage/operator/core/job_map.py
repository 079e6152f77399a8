"""A map for what the operator remembers of each job, in memory only."""

from collections.abc import Callable
from typing import Generic, TypeVar

from autostage.operator.core.job import Job
from autostage.operator.core.objects import Key

Record = TypeVar("Record")


class JobMap(Generic[Record]):
    """Maps a job to a record. It checks the UID, so a job applied again under one name inherits nothing."""

    def __init__(self) -> None:
        self._records: dict[Key, tuple[str, Record]] = {}

    def get(self, job: Job) -> Record | None:
        uid, record = self._records.get(job.key, (None, None))
        return record if uid == job.uid else None

    def set(self, job: Job, record: Record) -> None:
        self._records[job.key] = job.uid, record

    def setdefault(self, job: Job, record: Record) -> Record:
        if (known := self.get(job)) is not None:
            return known
        self.set(job, record)
        return record

    def forget(self, key: Key) -> None:
        self._records.pop(key, None)

    def keep_only(self, exists: Callable[[Key], object]) -> None:
        self._records = {key: entry for key, entry in self._records.items() if exists(key)}
