"""A run's output folder: who may write to it, its plan and its metrics."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from autostage.api.base import Versioned
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.output_files import (
    GRAPH_FILE,
    MEASUREMENTS_FILE,
    METRICS_FILE,
    PLAN_FILE,
    PROFILE_FILE,
)
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.errors import UserError
from autostage.runtime.output.identity import RunIdentity

RUN_FILE = "run.json"
MODEL, BEST_MODEL, AVERAGE_MODEL = MODEL_FOLDERS = ("model", "model-best", "model-ema")
REPORTS: dict[str, type[Versioned]] = {
    PLAN_FILE: Plan,
    GRAPH_FILE: Graph,
    MEASUREMENTS_FILE: Measurements,
    PROFILE_FILE: Profile,
}
"""Optional files. If the user has a file of the same name, the run does not write its own."""
_START_OF_OURS = re.compile(rb'\{\s*"version": ?\d+,')
_TAIL_BYTES = 2**16

_SPLIT: Any = {
    **dict.fromkeys(("fingerprint", "device_type", "replicas", "tensor", "sharded", "op_order"), True),
    **dict.fromkeys(("microbatches", "micro_batch_size", "replica_sizes", "schedule"), True),
    **dict.fromkeys(("compiled", "streams", "exchange"), True),
    "chunks": {"__all__": {"stage", "start", "stop"}},
    "stages": {"__all__": {"nodes", "recompute", "actions"}},
}
"""Measurements hold for any plan that agrees in these."""


class FolderOwner(Versioned):
    """The attempt that may write to a folder."""

    run_id: str
    attempt: int


class RunRecord(FolderOwner):
    """The contents of `run.json`: the folder's owner, the run's identity, and which files are ours."""

    READS: ClassVar[tuple[int, ...]] = (1, 2)

    version: int = 2
    identity: RunIdentity | None = None
    first_step: int = 0
    """The step after which the job with this `run_id` began."""
    foreign: list[str] = []
    """The names in `REPORTS` that are the user's files."""
    model_files: list[str] | None = None
    """A digest and the name of each file that we wrote to `model/`. None if version 1 wrote them."""
    other_model_files: dict[str, list[str]] = {}
    """The same for the other `MODEL_FOLDERS`."""
    reported_step: int = 0
    """A checkpoint's step for which `Training.on_metrics` has been called, so a resume need not call it."""
    stopped_short_of: int | None = None
    """The job's last step, if that call ended training."""

    def files_of(self, model: str) -> list[str] | None:
        return self.model_files if model == MODEL else self.other_model_files.get(model, [])

    def with_files(self, model: str, files: list[str]) -> "RunRecord":
        if model == MODEL:
            return self.model_copy(update={"model_files": files})
        return self.model_copy(update={"other_model_files": self.other_model_files | {model: files}})


def write_atomically(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    with temporary.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def store_report(root: Path, name: str, document: str) -> None:
    """Writes one of `REPORTS`, unless the user has such a file. Call it once the folder is claimed."""
    with suppress(OSError, UserError):  # No run should fail for want of it.
        record = read_record(root)
        if name not in (record.foreign if record else ()):
            write_atomically(root / name, document)


def not_ours(path: Path) -> UserError:
    return UserError(
        f"{path} was not written by Autostage and would be replaced; move it away, or choose another folder",
        "OutputInUse",
    )


def may_refuse(root: Path) -> bool:
    """Whether the folder holds anything that could keep a job out."""
    return any(
        os.path.lexists(root / name) for name in (RUN_FILE, METRICS_FILE, *MODEL_FOLDERS, "checkpoints")
    )


def partials(parent: Path, name_pattern: str) -> list[Path]:
    """Returns the unfinished folders that any attempt has made with `OutputFolder.partial`."""
    pattern = re.compile(rf"\.{name_pattern}\.[\w-]{{0,8}}-\d+\.partial")
    return [path for path in parent.glob(".*.partial") if pattern.fullmatch(path.name)]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_folder(path: Path, advance: Callable[[], None]) -> None:
    """Removes a folder and reports progress for each file, since a network volume may take minutes."""
    for file in path.glob("*"):
        with suppress(OSError):
            file.unlink()
        advance()
    shutil.rmtree(path, ignore_errors=True)


class OutputFolder:
    """The paths in a run's output folder, and writes that check that this attempt still owns it.

    All ranks use its paths. Only rank 0 calls the methods that write.
    """

    def __init__(self, root: str, owner: FolderOwner) -> None:
        self.root, self.owner = Path(root), owner
        self.checkpoints, self.model = self.root / "checkpoints", self.root / MODEL
        self.compiled = self.root / "compiled"
        self._metrics, self._owner_file = self.root / METRICS_FILE, self.root / RUN_FILE

    @classmethod
    def of(cls, assignment: Assignment) -> "OutputFolder":
        assert assignment.output_dir is not None
        return cls(assignment.output_dir, FolderOwner(run_id=assignment.run_id, attempt=assignment.attempt))

    def partial(self, parent: Path, name: str) -> Path:
        """Where `name` is written until it is complete. A superseded attempt cannot collide with it."""
        return parent / f".{name}.{self.owner.run_id[:8]}-{self.owner.attempt}.partial"

    def record(self) -> RunRecord | None:
        return read_record(self.root)

    def write_record(self, record: RunRecord) -> None:
        write_atomically(self._owner_file, record.model_dump_json())

    def holds_model(self) -> bool:
        patterns = "model*.safetensors", "adapter_model.safetensors", "*/adapter_model.safetensors"
        return any(any(self.model.glob(pattern)) for pattern in patterns)

    def foreign_reports(self, holds_run: bool) -> list[str]:
        record = self.record()
        known = record.foreign if record else () if holds_run else REPORTS
        there = (name for name in REPORTS if os.path.lexists(self.root / name))
        return [name for name in there if name in known or not _is_report(self.root / name)]

    def claim(self, plan: Plan, step: int, identity: RunIdentity | None = None) -> RunRecord:
        """Takes the folder over for a run that goes on after `step`."""
        self.check_not_superseded()
        previous, foreign = self.record(), self.foreign_reports(holds_run=step > 0)
        record = RunRecord(
            run_id=self.owner.run_id,
            attempt=self.owner.attempt,
            identity=identity,
            first_step=min(step, previous.first_step) if previous and self._is_same_job(previous) else step,
            foreign=foreign,
        )
        if previous:
            record.model_files, record.other_model_files = previous.model_files, previous.other_model_files
            record.reported_step = min(previous.reported_step, step)
            if previous.reported_step == step and _has_same_code(previous.identity, identity):
                record.stopped_short_of = previous.stopped_short_of
        if record.model_files is None and not self.holds_model():
            record.model_files = []
        self.checkpoints.mkdir(parents=True, exist_ok=True)
        self.write_record(record)
        if not self._holds_same_split(plan):
            for name in {MEASUREMENTS_FILE, GRAPH_FILE}.difference(foreign):
                (self.root / name).unlink(missing_ok=True)
        if PLAN_FILE not in foreign:
            write_atomically(self.root / PLAN_FILE, plan.model_dump_json(indent=2) + "\n")
        lines = self._metrics.read_text(errors="replace").splitlines() if self._metrics.exists() else []
        write_atomically(self._metrics, "".join(f"{line}\n" for line in lines if _step_of(line) <= step))
        return record

    def check_not_superseded(self) -> None:
        if (stored := self.record()) and self._is_same_job(stored) and stored.attempt > self.owner.attempt:
            raise self._superseded(stored)

    def check_owner(self) -> None:
        if (stored := self.record()) and not (
            self._is_same_job(stored) and stored.attempt == self.owner.attempt
        ):
            raise self._superseded(stored)

    def log(self, record: dict[str, Any]) -> None:
        self.check_owner()
        with self._metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def add_to_record(self, step: int, /, **fields: float) -> None:
        """Adds fields to the last line of the metrics file, if it is `step`'s. No other line changes."""
        self.check_owner()
        with self._metrics.open("r+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            tail = os.pread(file.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
            last = tail[tail.rfind(b"\n", 0, -1) + 1 :]
            if _step_of(last) == step:
                # Never shorter, so that one write does it all and a kill leaves one line or the other.
                line = json.dumps(json.loads(last) | fields).ljust(len(last) - 1) + "\n"
                os.pwrite(file.fileno(), line.encode(), size - len(last))

    def logged(self) -> Iterator[dict[str, Any]]:
        """Yields the steps' lines of the metrics file, without any that the user has added."""
        with self._metrics.open() as file:
            yield from (record for record in map(json.loads, file) if record.keys() >= {"step", "loss"})

    def note_reported(self, step: int, stopped_short_of: int | None) -> None:
        self.check_owner()
        if record := self.record():
            record.reported_step, record.stopped_short_of = step, stopped_short_of
            self.write_record(record)

    def store_measurements(self, measurements: Measurements) -> None:
        self.check_owner()
        store_report(self.root, MEASUREMENTS_FILE, measurements.model_dump_json())

    def sync_metrics(self) -> None:
        sync(self._metrics)

    def _holds_same_split(self, plan: Plan) -> bool:
        try:
            stored = Plan.from_json((self.root / PLAN_FILE).read_text())
        except (OSError, ValueError, UserError):
            return False
        return stored.model_dump(include=_SPLIT) == plan.model_dump(include=_SPLIT)

    def _is_same_job(self, other: FolderOwner) -> bool:
        return other.run_id == self.owner.run_id

    def _superseded(self, by: FolderOwner) -> UserError:
        who = f"attempt {by.attempt} of this job" if by.run_id == self.owner.run_id else "another job"
        return UserError(f"{who} has taken over {self.root}; give each job its own output.path", "Superseded")


def read_record(root: Path) -> RunRecord | None:
    try:
        text = (root / RUN_FILE).read_bytes()
        if "runId" not in json.loads(text):
            raise ValueError
        return RunRecord.from_json(text)
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        if not text.strip(b"\0") or (text.startswith(b'{"version":') and b'"runId"' in text):
            return None  # Ours, but damaged. The checkpoints say whose run it is.
        raise not_ours(root / RUN_FILE) from None


def _has_same_code(old: RunIdentity | None, new: RunIdentity | None) -> bool:
    return bool(
        old and new and (old.entrypoint, old.params, old.code) == (new.entrypoint, new.params, new.code)
    )


def _is_report(path: Path) -> bool:
    """Whether we wrote this file, even if it was cut short."""
    if path.is_symlink() or not path.is_file():
        return False
    text = path.read_bytes()
    try:
        REPORTS[path.name].from_json(text)
    except json.JSONDecodeError:
        return not text or bool(_START_OF_OURS.match(text))
    except (ValueError, RecursionError, UserError):
        return False
    return True


def _step_of(line: str | bytes) -> float:
    """Returns a metrics line's step: 0 for a line of the user's, so it is kept, and infinity if cut short."""
    try:
        return float(json.loads(line).get("step", 0))
    except (ValueError, AttributeError, TypeError):  # cut short by a kill
        return float("inf")
