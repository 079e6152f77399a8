"""Starts the contenders for some models on the first GPU, and lets them take turns."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from autostage.api.documents.plan import Plan
from benchmarks.gpu import processes
from benchmarks.gpu.cases import GB, Case
from benchmarks.gpu.contender import AUTOSTAGE, BY_HAND
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.techniques import VARIANTS

ROUNDS = 4
_CONTEXT_BYTES = 0.7 * GB
_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
"""What Autostage sets for its ranks, given to the hand-written loop too."""
_OUT_OF_TIME = "out of time; give the run more with GPU_ARGS=--minutes=N"
_TURNS_SHARE = 0.15
"""Of the time, kept for the turns if a contender is slow to start."""


@dataclass
class Run:
    """One contender's measurements on one model, or why there are none."""

    model: str
    compiled: bool
    contender: str
    batch: int
    turns: list[dict[str, float]] = field(default_factory=list)
    predicted_step_seconds: float | None = None
    predicted_bytes: int | None = None
    error: str | None = None
    skipped: str | None = None


class _Contender:
    def __init__(self, run: Run, case: Case, scratch: Path, log: Path) -> None:
        self.run, self.memory_bytes = run, case.memory_bytes(run.batch)
        self._case, self._scratch, self._log = case, scratch, log
        self._connection: Connection | None = None

    def start(self, stack: ExitStack, machine: Machine, environment: Mapping[str, str]) -> None:
        address = str(self._scratch / "referee")
        self._listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        self._listener.setblocking(False)
        params = {"case": self._case, "batch": self.run.batch, "referee": address}
        task = [self.run.contender, params, self.run.compiled, machine.free_bytes, str(self._scratch)]
        arguments = ["-m", "benchmarks.gpu.contender", json.dumps(task)]
        self._process = processes.start_python(arguments, self._log, environment)
        stack.callback(processes.end, self._process)

    def has_ended_its_turn(self, deadline: float) -> bool:
        """True after a failure too."""
        if not self._connection:
            with suppress(BlockingIOError):
                self._connection = Connection(self._listener.accept()[0].detach())
        with suppress(EOFError, ConnectionError):
            if self._connection and self._connection.poll():
                self.run.turns.append(self._connection.recv())
                return True
        if self._process.poll() is not None:
            self.run.error = processes.last_error(self._log)
        elif time.monotonic() > deadline:
            self.run.error = _OUT_OF_TIME
        else:
            return False
        processes.end(self._process)
        return True

    def take_turn(self, deadline: float) -> None:
        assert self._connection
        with suppress(ConnectionError):
            self._connection.send(None)
        while not self.has_ended_its_turn(deadline):
            time.sleep(0.02)

    def read_plan(self) -> None:
        if (file := self._scratch / "plan.json").exists():
            plan = Plan.from_json(file.read_text())
            self.run.predicted_step_seconds = plan.step_seconds
            self.run.predicted_bytes = plan.stages[0].peak_memory_bytes


def compare(
    cases: Mapping[str, Case], machine: Machine, folder: Path, seconds: float, environment: Mapping[str, str]
) -> list[Run]:
    """Autostage against a hand-written loop, eager and compiled."""
    room_bytes = 0.9 * machine.free_bytes - 4 * len(cases) * _CONTEXT_BYTES
    runs = [
        Run(model, compiled, contender, case.batch_within(room_bytes))
        for compiled in (False, True)
        for model, case in cases.items()
        for contender in (AUTOSTAGE, BY_HAND)
    ]
    return _measured(runs, cases, machine, folder, seconds, environment, room_bytes)


def compare_techniques(
    case: Case, machine: Machine, folder: Path, seconds: float, environment: Mapping[str, str]
) -> list[Run]:
    """Each of the `VARIANTS`. They keep their weights and state on the card while they wait."""
    waiting_bytes = (len(VARIANTS) - 1) * case.memory_bytes(0) + len(VARIANTS) * _CONTEXT_BYTES
    room_bytes = 0.9 * machine.free_bytes - waiting_bytes
    batch = case.batch_within(room_bytes)
    runs = [Run("llama", variant.compiled, name, batch) for name, variant in VARIANTS.items()]
    return _measured(runs, {"llama": case}, machine, folder, seconds, environment, room_bytes)


def time_kernels(folder: Path, seconds: float, environment: Mapping[str, str]) -> list[dict[str, Any]] | str:
    """Returns a row for each kernel, or the error."""
    log = folder / "kernels.log"
    process = processes.start_python(["-m", "benchmarks.gpu.kernels"], log, _on_first_card(environment))
    try:
        if process.wait(max(seconds, 0)):
            return processes.last_error(log)
    except subprocess.TimeoutExpired:
        return _OUT_OF_TIME
    finally:
        processes.end(process)
    rows: list[dict[str, Any]] = json.loads(
        next(r for r in log.read_text().splitlines() if r.startswith("[{"))
    )
    return rows


def _on_first_card(environment: Mapping[str, str]) -> dict[str, str]:
    first_card = environment.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return {**_ALLOCATOR, **environment, "CUDA_VISIBLE_DEVICES": first_card}


def _measured(
    runs: list[Run],
    cases: Mapping[str, Case],
    machine: Machine,
    folder: Path,
    seconds: float,
    environment: Mapping[str, str],
    room_bytes: float,
) -> list[Run]:
    deadline, environment = time.monotonic() + seconds, _on_first_card(environment)
    started_by = deadline - _TURNS_SHARE * seconds
    with ExitStack() as stack:
        contenders = []
        for run in runs:
            if run.compiled and machine.missing_for_compile:
                run.skipped = f"torch.compile needs {machine.missing_for_compile}"
                continue
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            name = f"{run.model}-{run.contender.replace(' ', '-')}{'-compiled' * run.compiled}"
            contenders.append(_Contender(run, cases[run.model], scratch, folder / f"{name}.log"))
        # Compiling takes most of the time, so as many start at once as the memory and the cores allow.
        waiting, starting = list(contenders), list[_Contender]()
        while waiting or starting:
            if waiting and (not starting or _fit_together([*starting, waiting[0]], room_bytes)):
                starting.append(waiting.pop(0))
                starting[-1].start(stack, machine, environment)
            starting = [each for each in starting if not each.has_ended_its_turn(started_by)]
            time.sleep(0.05)
        for contender in contenders:
            contender.read_plan()
            contender.run.turns.clear()  # Others were starting during the first.
        for number in range(ROUNDS):
            for contender in contenders[:: -1 if number % 2 else 1]:
                if not contender.run.error:
                    contender.take_turn(deadline)
    return runs


def _fit_together(contenders: list[_Contender], room_bytes: float) -> bool:
    cores = len(os.sched_getaffinity(0))
    return len(contenders) <= cores and sum(each.memory_bytes for each in contenders) <= room_bytes
