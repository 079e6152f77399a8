"""Seconds from typing `autostage plan` to its result for large models, and what they are spent on.

The command's time is by the clock, after a first run that compiles the planner's kernels. The parts are CPU
seconds in one fresh process. A rank repeats the entrypoint, the model and the trace at each start.
"""

import argparse
import importlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.large_models.jobs import JOBS, plan_command, spec_of

_PARTS = ("Imports", "Entrypoint", "Model", "Trace", "Analyses and costs", "Search")
_PLAIN = "Trace with plain export"


def _command_seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - started


def _parts(name: str, folder: Path, is_plain: bool) -> dict[str, float]:
    """Does the command's work in this process, or with `is_plain` only a trace that reuses nothing."""
    seconds = dict.fromkeys(_PARTS, 0.0)

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        started, inner = time.process_time(), sum(seconds.values())
        yield
        seconds[part] += time.process_time() - started - (sum(seconds.values()) - inner)

    importlib.import_module("autostage.runtime.worker.preload")
    from autostage import placement
    from autostage.api.documents.assignment import Assignment
    from autostage.api.manifests.helm_values import read_settings
    from autostage.api.manifests.reading import read_nodes
    from autostage.api.resources.job import JobSpec
    from autostage.operator.nodes.inventory import topology_for
    from autostage.runtime.capture.export import exporter
    from autostage.runtime.entrypoint import load_training
    from autostage.runtime.host.garbage import few_full_collections
    from autostage.runtime.tracer import trace as tracer

    seconds["Imports"] = time.process_time()
    spec = JobSpec.model_validate(spec_of(JOBS[name]))
    with timed("Entrypoint"):
        training = load_training(Assignment(name="large", spec=spec, code_dirs=[str(folder)]))
    replaced: list[tuple[Any, str, Any]] = [
        (tracer, "build_deferred", timed("Model")(tracer.build_deferred)),
        (tracer, "capture", timed("Trace")(tracer.capture)),
    ]
    if is_plain:
        replaced += [
            (exporter, step, nullcontext) for step in ("reusing_repeated_ops", "without_unused_work")
        ]
    with ExitStack() as stack, timed("Analyses and costs"):
        for module, function, replacement in replaced:
            stack.enter_context(patch.object(module, function, replacement))
        graph = tracer.trace(training, spec)
    if is_plain:
        return {_PLAIN: seconds["Trace"]}
    with timed("Search"), few_full_collections():
        settings = read_settings([folder / "values.yaml"])
        placement.plan(graph, topology_for(spec, *read_nodes(folder / "nodes.yaml"), settings=settings), spec)
    return seconds


def _in_fresh_process(name: str, folder: str, *flags: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.plan_command", "--jobs", name, "--parts-in", folder, *flags]
    seconds: dict[str, float] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["8b", "70b"])
    parser.add_argument("--runs", type=int, default=3, help="of the command, whose median is printed")
    parser.add_argument("--parts-in", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.parts_in:
        print(json.dumps(_parts(options.jobs[0], options.parts_in, options.plain)))
        return
    columns = ("Job", "Command", *_PARTS, _PLAIN)
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in options.jobs:
        with TemporaryDirectory() as folder:
            command = plan_command(JOBS[name], Path(folder))
            if name == options.jobs[0]:
                _command_seconds(command)
            parts = _in_fresh_process(name, folder) | _in_fresh_process(name, folder, "--plain")
            runs = [_command_seconds(command) for _ in range(options.runs)]
        cells = [f"{median(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})"]
        cells += [f"{seconds:.1f}" for seconds in parts.values()]
        print("| " + " | ".join([name, *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
