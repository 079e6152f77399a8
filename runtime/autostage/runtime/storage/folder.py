"""A run's output folder: who may write to it, its plan and its metrics."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from autostage.api.base import Versioned
from autostage.api.errors import UserError
from autostage.api.measurements import Measurements
from autostage.api.output_files import GRAPH_FILE, MEASUREMENTS_FILE, METRICS_FILE, PLAN_FILE
from autostage.api.plan import Plan

_SPLIT: Any = {
    **dict.fromkeys(("fingerprint", "device_type", "replicas", "tensor", "sharded", "op_order"), True),
    **dict.fromkeys(("microbatches", "micro_batch_size", "replica_sizes", "schedule"), True),
    **dict.fromkeys(("compiled", "streams", "exchange"), True),
    "chunks": {"__all__": {"stage", "start", "stop"}},
    "stages": {"__all__": {"nodes", "recompute", "actions"}},
}
"""Measurements hold for any plan that agrees in these."""


class Owner(Versioned):
    """`run.json`: the attempt that may write here."""

    run_id: str
    attempt: int


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    with temporary.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def store_graph(root: Path, document: str) -> None:
    """For reports. Call it once the ranks have claimed the folder."""
    with suppress(OSError):
        write_atomically(root / GRAPH_FILE, document)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(path: Path, advance: Callable[[], None]) -> None:
    """File by file, since a network volume may take minutes over a large checkpoint."""
    for file in path.glob("*"):
        with suppress(OSError):
            file.unlink()
        advance()
    shutil.rmtree(path, ignore_errors=True)


class OutputFolder:
    """All ranks use its paths; only rank 0 calls the methods that write."""

    def __init__(self, root: str, owner: Owner) -> None:
        self.root, self.owner = Path(root), owner
        self.checkpoints, self.model = self.root / "checkpoints", self.root / "model"
        self.compiled = self.root / "compiled"
        self._metrics, self._owner_file = self.root / METRICS_FILE, self.root / "run.json"

    def partial(self, parent: Path, name: str) -> Path:
        """Where `name` is written until it is complete. A superseded attempt cannot collide with it."""
        return parent / f".{name}.{self.owner.run_id[:8]}-{self.owner.attempt}.partial"

    def claim(self, plan: Plan, step: int) -> None:
        """Takes the folder over for a run that goes on after `step`."""
        previous = self._stored_owner()
        if (
            previous is None
            and step == 0
            and (taken := [p for p in (self.model, self._metrics) if p.exists()])
        ):
            raise UserError(
                f"{taken[0]} was not written by Autostage and would be replaced; choose another folder",
                "OutputInUse",
            )
        if previous and previous.run_id == self.owner.run_id and previous.attempt > self.owner.attempt:
            raise self._superseded(previous)
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        write_atomically(self._owner_file, self.owner.model_dump_json())
        if not self._holds_same_split(plan):
            for name in (MEASUREMENTS_FILE, GRAPH_FILE):
                (self.root / name).unlink(missing_ok=True)
        write_atomically(self.root / PLAN_FILE, plan.model_dump_json(indent=2) + "\n")
        lines = self._metrics.read_text().splitlines() if self._metrics.exists() else []
        write_atomically(self._metrics, "".join(f"{line}\n" for line in lines if _step_of(line) <= step))

    def check_owner(self) -> None:
        if (stored := self._stored_owner()) and stored != self.owner:
            raise self._superseded(stored)

    def log(self, record: dict[str, Any]) -> None:
        self.check_owner()
        with self._metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def add_to_last_record(self, **fields: float) -> None:
        if not (lines := self._metrics.read_text().splitlines()):
            return
        *earlier, last = lines
        write_atomically(
            self._metrics, "".join(f"{line}\n" for line in (*earlier, json.dumps(json.loads(last) | fields)))
        )

    def losses(self) -> Iterator[tuple[int, float]]:
        with self._metrics.open() as file:
            for record in map(json.loads, file):
                with suppress(KeyError):
                    yield record["step"], record["loss"]

    def store_measurements(self, measurements: Measurements) -> None:
        self.check_owner()
        with suppress(OSError):  # No run should fail for want of them.
            write_atomically(self.root / MEASUREMENTS_FILE, measurements.model_dump_json())

    def sync_metrics(self) -> None:
        sync(self._metrics)

    def _holds_same_split(self, plan: Plan) -> bool:
        try:
            stored = Plan.from_json((self.root / PLAN_FILE).read_text())
        except (OSError, ValueError, UserError):
            return False
        return stored.model_dump(include=_SPLIT) == plan.model_dump(include=_SPLIT)

    def _stored_owner(self) -> Owner | None:
        try:
            return Owner.from_json(self._owner_file.read_text())
        except (FileNotFoundError, ValueError):
            return None

    def _superseded(self, by: Owner) -> UserError:
        who = f"attempt {by.attempt} of this job" if by.run_id == self.owner.run_id else "another job"
        return UserError(f"{who} has taken over {self.root}; give each job its own output.path", "Superseded")


def _step_of(line: str) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):  # cut short by a kill
        return float("inf")
