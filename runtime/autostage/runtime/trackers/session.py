"""Rank 0's side of the trackers.

Each gets its own process, so that neither a slow server nor a library's threads, random draws and settings
can reach training, or a tracker that the user's code runs itself.
"""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.api.resources.job import TrackerName
from autostage.runtime.output.folder import read_record
from autostage.runtime.trackers.interface import TrackedJob
from autostage.runtime.trackers.redaction import redacted
from autostage.runtime.trackers.spool import SpoolWriter
from autostage.runtime.trackers.table import TRACKERS

FINISH_SECONDS, STOP_SECONDS = 60.0, 10.0
"""How long the trackers may take to catch up after the last step, and after a failure or a stop."""
_RECORDED = {"entrypoint", "params", "training", "devices", "parallelism"}
"""Not the template, whose variables may be credentials."""


def require_installed(names: Iterable[TrackerName] | None) -> None:
    for name in names or ():
        spec = importlib.util.find_spec(TRACKERS[name].package)
        if spec is None or spec.origin is None:  # A folder of logs with that name has no origin.
            raise UserError(
                f"training.logTo has {name}, which is not installed; add it with "
                f"`pip install 'autostage[{name}]'` where the job runs, or take it out of the list",
                "BadSetup",
            )


class Trackers:
    """The job's `training.logTo`. No method raises, and only `close` waits.

    `say` is also called from other threads.
    """

    def __init__(self, assignment: Assignment, root: Path | None, say: Callable[[str], None]) -> None:
        self._assignment, self._root, self._say = assignment, root, say
        self._spool: SpoolWriter | None = None
        self._senders: list[_Sender] = []

    def start(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Takes the records of metrics.jsonl that the run keeps. Call it once the folder is claimed."""
        if not (names := self._assignment.spec.training.log_to):
            return
        try:
            self._spool, step = SpoolWriter(self._job()), 0
            for record in history:
                self._spool.add(step := record["step"], record)
            for name in dict.fromkeys(names):
                self._senders.append(_Sender(name, self._spool, step, self._say))
        except OSError as error:
            self._give_up(error)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        try:
            if self._spool:
                self._spool.add(step, values)
        except OSError as error:
            self._give_up(error)

    def close(self, finished: bool) -> None:
        try:
            if self._spool:
                self._spool.end(finished)
        except OSError as error:
            self._give_up(error)
        deadline = time.monotonic() + (FINISH_SECONDS if finished else STOP_SECONDS)
        for sender in self._senders:
            if not sender.end(deadline) and finished:
                remedy = " Run the job again to send them; it trains nothing more." if self._root else ""
                self._say(f"Some steps may not have reached {sender.name}.{remedy}")
        self._release()

    def _job(self) -> TrackedJob:
        spec = self._assignment.spec
        settings = spec.model_dump(mode="json", include=_RECORDED, exclude_none=True)
        record = read_record(self._root) if self._root else None
        if record and record.identity:
            computed = record.identity.model_dump(include={"entrypoint", "params", "settings", "code"})
        else:
            computed = settings
        text = json.dumps([computed, spec.training.steps], sort_keys=True, default=str)
        return TrackedJob(
            name=self._assignment.name,
            settings=redacted(settings),
            digest=hashlib.sha256(text.encode()).hexdigest(),
            root=self._root.resolve() if self._root else None,
        )

    def _give_up(self, error: OSError) -> None:
        self._say(f"This attempt logs no more to its trackers ({error}). Training goes on.")
        self._release()

    def _release(self) -> None:
        while self._senders:
            self._senders.pop().end(deadline=0)
        if self._spool:
            self._spool.close()
            self._spool = None


class _Sender:
    """One tracker's process, whose messages a thread passes on."""

    def __init__(
        self, name: TrackerName, spool: SpoolWriter, resumed_step: int, say: Callable[[str], None]
    ) -> None:
        self.name = name
        arguments = map(str, (name, spool.descriptor, resumed_step, os.getpid()))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "autostage.runtime.trackers.sender", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            pass_fds=[spool.descriptor],
            start_new_session=True,  # Ctrl-C is for the rank, which then closes the trackers.
        )
        self._relay = threading.Thread(target=self._pass_on, args=(say,), daemon=True)
        self._relay.start()

    def end(self, deadline: float) -> bool:
        """Waits until the deadline at most, and returns whether the tracker has every step."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        if self._process.poll() is None:
            with suppress(psutil.Error):  # W&B's own process would go on trying.
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._relay.join(1)
        return self._process.wait() == 0

    def _pass_on(self, say: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                say(line.decode().rstrip())
