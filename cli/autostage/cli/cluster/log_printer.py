"""Prints the logs of a job's pods as one.

Each line starts with its source, so that no pod can forge another's lines.
"""

import heapq
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty, Queue
from threading import Thread

import typer

from autostage.api.errors import UserError
from autostage.api.resources.status import FailureSummary
from autostage.cli.cluster.connection import FORBIDDEN, SERVER_ERROR, UNREACHABLE
from autostage.cli.cluster.container_logs import ContainerLog, LogLine, logs_of
from autostage.cli.cluster.first_failure import first_failure
from autostage.cli.cluster.job import ClusterJob
from autostage.cli.terminal.escaping import printable
from autostage.operator.core.objects import Object, name_of

_POLL_SECONDS = 1
_OUTAGE_SECONDS = 120
_DRAIN_SECONDS = 10
_READERS = 8
_BUFFERED_LINES = 10_000


class LogPrinter:
    """Prints a job's logs in order of time, and follows them through the job's restarts."""

    def __init__(self, job: ClusterJob, timestamps: bool) -> None:
        self._job, self._timestamps = job, timestamps
        self._logs: dict[str, ContainerLog] = {}
        """The logs that have been found, by their label."""
        self._complete: set[str] = set()
        self._followers: dict[str, Thread] = {}
        self._arrived: Queue[LogLine] = Queue(_BUFFERED_LINES)
        self._failed_pod: str | None = None
        self._state = ""

    def print_existing(self, tail: int | None) -> None:
        pods = self._job.pods()
        failure = first_failure(self._job.status, pods)
        logs = self._find_logs(pods)
        with ThreadPoolExecutor(_READERS) as readers:
            read = list(zip(logs, readers.map(lambda log: self._read_log(log, tail), logs), strict=True))
        if failure:
            self._print_failure(failure)
            own = [line for log, lines in read if log.pod == failure.pod for line in lines]
            if own:
                self._print(own)
            elif not any(log.pod == failure.pod for log in logs):
                gone = failure.pod not in map(name_of, pods)
                cause = "is gone, and its log with it" if gone else "never started, so it has no log"
                self._print([LogLine(failure.time, "job", f"pod {failure.pod} {cause}")])
                self._print(self._events())
        others = (lines for log, lines in read if not failure or log.pod != failure.pod)
        self._print(heapq.merge(*others, key=lambda line: line.time))
        if not logs:
            self._show_state("no pod has a log; ")

    def follow(self) -> None:
        """Prints new lines until the job has ended or is deleted."""
        while (job := self._poll()) and not job.status.finished:
            self._print_for(_POLL_SECONDS)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while any(map(Thread.is_alive, self._followers.values())) and time.monotonic() < deadline:
            self._print_for(0.05)
        self._print(self._arrived.get() for _ in range(self._arrived.qsize()))
        if job:
            self._show_state()
        else:
            _print_note(f"job {self._job.name} was deleted")

    def _poll(self) -> ClusterJob | None:
        """Reads the job again, and follows each unfinished log, including one whose connection broke."""
        job, pods = self._reread_with_retries()
        if job is None:
            return None
        self._job = job
        for log in self._find_logs(pods):
            follower = self._followers.get(log.label)
            if not (follower and follower.is_alive()) and log.label not in self._complete:
                self._followers[log.label] = Thread(target=self._follow, args=(log, log.ended), daemon=True)
                self._followers[log.label].start()
        if (failure := first_failure(job.status, pods)) and failure.pod != self._failed_pod:
            self._print_failure(failure)
        if not job.status.finished:
            self._show_state()
        return job

    def _reread_with_retries(self) -> tuple[ClusterJob | None, list[Object]]:
        deadline, told = time.monotonic() + _OUTAGE_SECONDS, False
        while True:
            try:
                return self._job.reread(), self._job.pods()
            except UserError as error:
                if error.reason not in (UNREACHABLE, SERVER_ERROR) or time.monotonic() > deadline:
                    raise
                if not told:
                    _print_note(f"the cluster does not answer; trying again for {_OUTAGE_SECONDS} s")
                told = True
            self._print_for(_POLL_SECONDS)

    def _find_logs(self, pods: Sequence[Object]) -> list[ContainerLog]:
        found = []
        for log in (log for pod in pods for log in logs_of(self._job, pod)):
            known = self._logs.setdefault(log.label, log)
            known.ended = log.ended
            found.append(known)
        return found

    def _read_log(self, log: ContainerLog, tail: int | None) -> list[LogLine]:
        try:
            lines = log.read(tail)
        except UserError as error:
            if error.reason == FORBIDDEN:
                raise
            # One dead node must not hide the others' logs.
            return [LogLine(log.created, "job", f"the log of pod {log.pod} cannot be read: {error.message}")]
        if log.ended:
            self._complete.add(log.label)
        return lines

    def _follow(self, log: ContainerLog, ended: bool) -> None:
        with suppress(UserError):  # The next poll tries again, if the pod is still there.
            for line in log.follow():
                self._arrived.put(line)
            if ended:
                self._complete.add(log.label)

    def _events(self) -> Iterator[LogLine]:
        for event in self._job.events():
            yield LogLine(event.time, "event", f"{event.reason}: {event.message}")

    def _print_failure(self, failure: FailureSummary) -> None:
        self._failed_pod = failure.pod
        when = f"{failure.time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
        self._print([LogLine(failure.time, "job", f"{failure.reason} at {when}: {failure.message}")], "red")

    def _show_state(self, preface: str = "") -> None:
        status = self._job.status
        state = f"{status.phase}: {status.message}" if status.phase else "not yet seen by the operator"
        if state != self._state:
            self._state = state
            _print_note(f"{preface}job {self._job.name} is {state}")

    def _print_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(Empty):
            while (left := deadline - time.monotonic()) > 0:
                self._print([self._arrived.get(timeout=left)])

    def _print(self, lines: Iterable[LogLine], colour: str = "cyan") -> None:
        for line in lines:
            prefix = typer.style(f"[{line.label}]", fg=colour)
            if self._timestamps:
                prefix += f" {_stamp(line.time)}"
            for part in printable(line.text).split("\n"):
                typer.echo(f"{prefix} {part}")


def _stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _print_note(text: str) -> None:
    typer.echo(" ".join(printable(text).split()), err=True)
