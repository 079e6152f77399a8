"""Runs of one job under different pins, which stay alive to take turns."""

import json
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.cli.commands.run import run
from autostage.cli.local.job import open_job
from autostage.placement.candidates.problem import Problem
from benchmarks.training.turns import RANKS, Contender


@dataclass(eq=False)
class Entry:
    """One running job, with its plan and its measured step times."""

    name: str
    manifest: Path
    plan: Plan
    contender: Contender
    first_seconds: float
    """A step, just after the plan was made."""
    later_seconds: list[float] = field(default_factory=list)
    roofline_seconds: float = 0.0

    def honours(self, pins: dict[str, Any]) -> bool:
        recompute = any(stage.recompute for stage in self.plan.stages)
        settings = {**dict(self.plan), "stages": len(self.plan.stages), "recompute": recompute}
        return all(settings[name] == value for name, value in pins.items())


def enter(folder: Path, name: str, job: dict[str, Any], pins: dict[str, Any]) -> Entry:
    """Starts a job, which pauses after its first steps."""
    address, manifest, output = (folder / f"{name}.{ending}" for ending in ("socket", "yaml", "run"))
    spec = {
        **job,
        "params": {**job["params"], "referee": str(address)},
        "devices": {"type": "cpu", "min": 1, **({} if pins else {"max": RANKS})},
        "parallelism": pins,
    }
    header = {"apiVersion": "autostage.dev/v1alpha1", "kind": "AutoParallelJob", "metadata": {"name": "job"}}
    manifest.write_text(json.dumps({**header, "spec": spec}))
    contender = Contender(str(address), partial(_start, manifest, output))
    seconds = contender.turn()
    return Entry(name, manifest, Plan.from_json((output / "plan.json").read_text()), contender, seconds)


def _start(manifest: Path, output: Path) -> Callable[[], None]:
    """In a thread, so that all runs share one import of torch."""

    def train() -> None:
        try:
            run(manifest, output)
        except UserError as error:
            if not (output / "metrics.jsonl").exists():  # Later it is how the run ends.
                print(f"{manifest.stem}: {error.message}", file=sys.stderr, flush=True)
                os._exit(1)

    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    return thread.join


def take_rounds(entries: list[Entry], rounds: int) -> None:
    for number in range(rounds):
        for entry in entries[:: -1 if number % 2 else 1]:
            entry.later_seconds.append(entry.contender.turn())


def estimate(entries: list[Entry]) -> None:
    """What the same plans cost without a profile."""
    graph: Graph | None = None
    for entry in entries:
        with open_job(entry.manifest) as job:
            graph = graph or job.trace()
            problem = Problem(graph, job.this_machine(), job.assignment.spec.training.precision)
            entry.roofline_seconds = problem.split_of(entry.plan).step_seconds
