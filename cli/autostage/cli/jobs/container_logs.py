"""The logs that a job's pods have, each read on from where it was left."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import dropwhile
from typing import NamedTuple

from autostage.api.resources.job import TRAINER_CONTAINER
from autostage.cli.jobs.cluster import ClusterJob
from autostage.cli.jobs.connection import READ_SECONDS, Query
from autostage.operator.job import Job
from autostage.operator.lifecycle.pod_states import created_at
from autostage.operator.objects import Object, dig, name_of

_QUIET_SECONDS = 300
"""A followed log that says nothing for this long is asked for again, in case its connection is dead."""


class Line(NamedTuple):
    time: datetime
    label: str
    text: str


@dataclass
class ContainerLog:
    job: ClusterJob
    pod: str
    container: str
    label: str
    ended: bool
    """The container had, when its pod was listed."""
    created: datetime
    latest: datetime | None = None
    """Of the lines that have been read."""

    def so_far(self, tail: int | None) -> list[Line]:
        if tail is None:
            return list(self._read({}, READ_SECONDS))
        # Even for none, one line is needed to know where following starts.
        lines = list(self._read({"tailLines": max(tail, 1)}, READ_SECONDS))
        return lines if tail else []

    def follow(self) -> Iterator[Line]:
        query = {"follow": "true"}
        if (latest := self.latest) is None:
            return self._read(query, _QUIET_SECONDS)
        query["sinceTime"] = f"{latest.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"  # It takes whole seconds.
        return dropwhile(lambda line: line.time <= latest, self._read(query, _QUIET_SECONDS))

    def _read(self, query: Query, patience_seconds: float) -> Iterator[Line]:
        query = {**query, "container": self.container, "timestamps": "true"}
        for line in self.job.connection.lines(
            self.job.path("pods", self.pod, "log"), query, patience_seconds
        ):
            stamp, _, text = line.partition(" ")
            try:
                time = datetime.fromisoformat(stamp).astimezone(UTC)
            except ValueError:  # A kubelet's own remark, such as that the log has been removed.
                time, text = self.latest or self.created, line
            self.latest = max(time, self.latest or time)
            # Of a progress bar, this leaves what a terminal would show.
            yield Line(time, self.label, text.rpartition("\r")[2])


def logs_of(job: ClusterJob, pod: Object) -> Iterator[ContainerLog]:
    """The trainer's once it has started, and that of an init container which kept it from starting."""
    name = name_of(pod)
    label = name.removeprefix(f"{Job(job.raw).prefix}-")
    sidecars = {c["name"] for c in pod["spec"].get("initContainers", []) if c.get("restartPolicy")}
    for status in dig(pod, "status", "initContainerStatuses") or []:
        if status["name"] not in sidecars and dig(status, "state", "terminated", "exitCode"):
            yield ContainerLog(job, name, status["name"], f"{label}/{status['name']}", True, created_at(pod))
    for status in dig(pod, "status", "containerStatuses") or []:
        state = status.get("state") or {}
        if status["name"] == TRAINER_CONTAINER and {"running", "terminated"} & state.keys():
            yield ContainerLog(job, name, TRAINER_CONTAINER, label, "terminated" in state, created_at(pod))
