"""Plans each job with the real command, and exits with 1 if a plan misses its target or its rehearsal."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.plan import Plan
from autostage.api.manifests.helm_values import read_settings
from autostage.api.manifests.reading import read_nodes
from autostage.api.resources.job import JobSpec
from autostage.operator.nodes.inventory import topology_for
from benchmarks.large_models.jobs import JOBS, LargeJob, plan_command, spec_of
from benchmarks.rehearsal.verdict import in_words, misses
from tests.stand_in.rehearsal import Case, Rehearsal, rehearse

_GIB = 2**30
_FLOPS_ERROR = 0.05
_COLUMNS = ("Job", "GPUs", "Plan", "Tokens a second", "Utilisation", "Peak GiB")
_REHEARSED = ("Above the live peak", "Sent / planned", "FLOPs / planned")


def _planned(job: LargeJob, folder: Path) -> tuple[Plan, float]:
    command, started = plan_command(job, folder), time.perf_counter()
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Plan.from_json(printed), time.perf_counter() - started


def _rehearsed(job: LargeJob, folder: Path) -> Rehearsal:
    plan_command(job, folder)
    spec, settings = JobSpec.model_validate(spec_of(job)), read_settings([folder / "values.yaml"])
    case = Case(
        assignment=Assignment(name="large", spec=spec, code_dirs=[str(folder)]),
        topology=topology_for(spec, *read_nodes(folder / "nodes.yaml"), settings=settings),
    )
    (rehearsal,) = rehearse([case])
    return rehearsal


def _span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(format(value, form) for value in (min(values), max(values))))


def _verdicts(rehearsal: Rehearsal) -> tuple[list[str], list[str]]:
    """Returns the cells of `_REHEARSED`, and what missed."""
    plan = rehearsal.plan
    pairs = [(plan.stages[rank.stage], rank) for rank in rehearsal.ranks]
    planned_flops = sum(stage.product_flops or 0 for stage, _ in pairs)
    flops = sum(rank.flops for rank in rehearsal.ranks) / planned_flops
    cells = [
        _span([stage.peak_memory_bytes / rank.peak_bytes - 1 for stage, rank in pairs], ".1%"),
        _span([rank.sent_bytes / stage.sent_bytes for stage, rank in pairs], ".2f"),
        f"{flops:.2f}",
    ]
    missed = {miss for rank in rehearsal.ranks for miss in misses(rehearsal, rank)}
    return cells, sorted(missed) + ["FLOPs"] * (abs(flops - 1) > _FLOPS_ERROR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rehearse", action="store_true", help="also run each plan on the stand-in GPU")
    options, has_missed = parser.parse_args(), False
    columns = (*_COLUMNS, *(_REHEARSED if options.rehearse else ("Seconds to plan",)), "Misses")
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in options.jobs:
        job = JOBS[name]
        with TemporaryDirectory() as folder:
            if options.rehearse:
                rehearsal = _rehearsed(job, Path(folder))
                plan, (cells, missed) = rehearsal.plan, _verdicts(rehearsal)
            else:
                plan, seconds = _planned(job, Path(folder))
                cells, missed = [f"{seconds:.1f}"], []
        missed += ["utilisation"] * (plan.utilisation < job.least_utilisation)
        tokens = job.batch * job.params["length"] / plan.step_seconds
        peaks = _span([stage.peak_memory_bytes / _GIB for stage in plan.stages], ".1f")
        row = [name, str(job.gpus), in_words(plan), f"{tokens:,.0f}", f"{plan.utilisation:.1%}", peaks]
        print("| " + " | ".join([*row, *cells, ", ".join(missed)]) + " |", flush=True)
        has_missed |= bool(missed)
    sys.exit(int(has_missed))


if __name__ == "__main__":
    main()
