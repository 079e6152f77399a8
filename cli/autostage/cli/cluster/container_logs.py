"""Reads the logs of a job's containers, and resumes each where it was left."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import dropwhile
from typing import NamedTuple

from autostage.api.resources.job import TRAINER_CONTAINER
from autostage.cli.cluster.connection import READ_SECONDS, Query
from autostage.cli.cluster.job import ClusterJob
from autostage.operator.core.job import Job
from autostage.operator.core.objects import Object, dig, name_of
from autostage.operator.lifecycle.pod_states import created_at

_QUIET_SECONDS = 300
"""A followed log that says nothing for this long is asked for again, in case its connection is dead."""


class LogLine(NamedTuple):
    """One line of a log, with its time and the label of its source."""

    time: datetime
    label: str
    text: str


@dataclass
class ContainerLog:
    """One container's log, and how far it has been read."""

    job: ClusterJob
    pod: str
    container: str
    label: str
    ended: bool
    """Whether the container had ended when its pod was listed."""
    created: datetime
    latest: datetime | None = None
    """The time of the newest line that has been read."""

    def read(self, tail: int | None) -> list[LogLine]:
        """Returns the lines that exist now, or the last `tail` of them."""
        if tail is None:
            return list(self._read({}, READ_SECONDS))
        # Even with a tail of 0, one line is needed to know where following starts.
        lines = list(self._read({"tailLines": max(tail, 1)}, READ_SECONDS))
        return lines if tail else []

    def follow(self) -> Iterator[LogLine]:
        query = {"follow": "true"}
        if (latest := self.latest) is None:
            return self._read(query, _QUIET_SECONDS)
        query["sinceTime"] = f"{latest.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"  # It takes whole seconds.
        return dropwhile(lambda line: line.time <= latest, self._read(query, _QUIET_SECONDS))

    def _read(self, query: Query, timeout_seconds: float) -> Iterator[LogLine]:
        query = {**query, "container": self.container, "timestamps": "true"}
        for line in self.job.connection.lines(self.job.path("pods", self.pod, "log"), query, timeout_seconds):
            stamp, _, text = line.partition(" ")
            try:
                time = datetime.fromisoformat(stamp).astimezone(UTC)
            except ValueError:  # A kubelet's own message, such as that the log has been removed.
                time, text = self.latest or self.created, line
            self.latest = max(time, self.latest or time)
            # Keeps only the last state of a progress bar, as a terminal would.
            yield LogLine(time, self.label, text.rpartition("\r")[2])


def logs_of(job: ClusterJob, pod: Object) -> Iterator[ContainerLog]:
    """Yields the trainer's log once it has started, and that of an init container that failed."""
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
