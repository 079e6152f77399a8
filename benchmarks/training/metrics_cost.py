"""The share of a step that measuring takes, on the training benchmark's models.

The same ranks take steps with measuring and without it in turn. That ratio is as noisy as the machine, so
the time inside the measuring code is added up as well, with what a pod's launcher does with the result.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import torch.distributed as dist
from prometheus_client import generate_latest
from rich.console import Console
from rich.table import Table

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.measurements import Measurements
from autostage.api.resources.job import JobSpec
from autostage.runtime import Training, local
from autostage.runtime.launcher import launcher
from autostage.runtime.metrics.meter import StepMeter
from autostage.runtime.metrics.stage_times import StageTimes
from autostage.runtime.pod import StageObserver
from autostage.runtime.timing.clock import ActivityClock
from autostage.runtime.trainer.loop import Trainer
from benchmarks.training import models
from benchmarks.training.turns import RANKS

PLANS = {
    "2 stages": {"stages": RANKS},
    "DDP": {"replicas": RANKS, "sharded": False},
    "FSDP2": {"replicas": RANKS, "sharded": True},
}
_WARM_UP_STEPS = 4
_ORDER = (True, False, False, True)


class _Tally:
    def __init__(self) -> None:
        self.on, self.seconds = True, 0.0

    def around(self, function: Callable[..., Any], when_off: Any = None) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            if not self.on:
                return when_off() if when_off else None
            began, before = time.perf_counter(), self.seconds
            result = function(*arguments)
            self.seconds = before + time.perf_counter() - began  # Nested calls count once.
            return result

        return timed


def job(name: str, results: str) -> Training:
    """Also puts a switch and a stopwatch around all that measures in this process."""
    tally, steps = _Tally(), []
    doing, step = ActivityClock.doing, Trainer._step

    @contextmanager
    def timed_doing(*arguments: Any) -> Iterator[None]:
        manager = tally.around(doing, nullcontext)(*arguments)
        tally.around(manager.__enter__)()
        yield
        tally.around(manager.__exit__)(None, None, None)

    def timed_step(trainer: Trainer, microbatches: Any) -> Any:
        tally.on, tally.seconds = len(steps) < _WARM_UP_STEPS or _ORDER[len(steps) % len(_ORDER)], 0.0
        began = time.perf_counter()
        result = step(trainer, microbatches)
        steps.append((time.perf_counter() - began, tally.seconds))
        Path(results, f"{dist.get_rank()}.json").write_text(json.dumps(steps[_WARM_UP_STEPS:]))
        return result

    patches = [
        (ActivityClock, "doing", timed_doing),
        (ActivityClock, "take", tally.around(ActivityClock.take, list)),
        (StepMeter, "add", tally.around(StepMeter.add)),
        (StageTimes, "own_terms", tally.around(StageTimes.own_terms, list)),
        (StageTimes, "add", tally.around(StageTimes.add)),
        (Trainer, "_step", timed_step),
    ]
    for owner, attribute, replacement in patches:
        setattr(owner, attribute, replacement)
    return replace(models.job(name, referee=""), optimizer=lambda named: torch.optim.AdamW(named, lr=1e-4))


def _train(model: str, pins: dict[str, Any], steps: int, folder: Path) -> float:
    """Returns the launcher's seconds for each step. Every publication is also packed and scraped."""
    spec = JobSpec.model_validate(
        {
            "entrypoint": "benchmarks.training.metrics_cost:job",
            "params": {"name": model, "results": str(folder)},
            "training": {"steps": steps, "globalBatchSize": models.CASES[model].batch_size},
            "devices": {"type": "cpu", "min": RANKS, "max": RANKS},
            "parallelism": pins,
        }
    )
    assignment = Assignment(name=model, spec=spec, code_dirs=[str(Path(__file__).parents[2])])
    local.start(spec)
    plan = placement.plan(launcher.trace(assignment), local.this_machine(spec), spec)
    observer, tally = StageObserver(assignment.model_copy(update={"plan": plan}), None), _Tally()

    def measured(event: Measurements | launcher.CheckpointSaved) -> None:
        observer.measured(event)
        generate_latest(observer.registry)
        if isinstance(event, Measurements):
            event.pack()

    with redirect_stdout(None):
        local.train(assignment, plan, folder / "run", tally.around(observer), tally.around(measured))
    return tally.seconds / steps


def _measure(model: str, pins: dict[str, Any], rounds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        launcher_seconds = _train(model, pins, _WARM_UP_STEPS + rounds * len(_ORDER), Path(folder))
        ranks = [torch.tensor(json.loads(Path(folder, f"{r}.json").read_text())) for r in range(RANKS)]
    seconds, inside = torch.stack(ranks).unflatten(1, (rounds, -1)).unbind(-1)
    on = torch.tensor(_ORDER)
    ratios = (seconds[..., on].mean((0, 2)) / seconds[..., ~on].mean((0, 2))).tolist()
    share = (inside[..., on].mean((1, 2)).max() + launcher_seconds) / seconds[..., ~on].mean()
    return f"{share:.2%}\n{fmean(ratios):.3f} ± {2 * stdev(ratios) / rounds**0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(models.CASES), default=list(models.CASES))
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    title = "Share of a step inside the measuring code; step with it over step without (CPU, measured)"
    table = Table("", *arguments.models, title=title)
    for name, pins in PLANS.items():
        table.add_row(name, *(_measure(model, pins, max(2, arguments.rounds)) for model in arguments.models))
    Console().print(table)


if __name__ == "__main__":
    main()
