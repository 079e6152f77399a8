"""Traces and plans each case, forks its ranks in turn, and prints a line of JSON for it."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.entrypoint import load_training
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.parallel import engine
from autostage.runtime.tracer import trace
from tests.stand_in.rehearsal import Case, Rehearsal
from tests.stand_in.rehearsal.rank import in_child, run_rank

_PLANNING_SECONDS = 600
"""So that a busy machine gets the same plan."""
_capture = trace.capture


def _trace_key(spec: JobSpec) -> str:
    """Experts are fused whenever they are to be divided."""
    read = {"entrypoint": True, "params": True, "training": {"precision", "fuse"}, "parallelism": {"expert"}}
    return spec.model_dump_json(include=read)


def _graph_of(assignment: Assignment) -> Graph:
    return trace.trace(load_training(assignment), assignment.spec)


def _share_trace(assignment: Assignment) -> None:
    """The tracer and each rank would make the same one, which takes longer than the steps do."""
    training, spec = load_training(assignment), assignment.spec
    model = build_deferred(training.model, spec.training.seed).model
    trace.capture = engine.capture = _capture
    with suppress(Uncapturable):
        known = _capture(
            LossExporter.of_job(training, model, trace.training_layout(training, spec), spec), spec
        )
        if training.eval_dataset is None:
            trace.capture = engine.capture = lambda *_: known


def main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_num_threads(1)  # The threads of OpenMP do not survive a fork.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Finding no GPU, a trace would replace the stand-in's device guard, for the forked ranks too.
    torch._C._ensureCUDADeviceGuardSet = lambda: None
    traced, graph = None, None
    for case in map(Case.model_validate, json.loads(Path(sys.argv[1]).read_text())):
        spec = case.assignment.spec
        if traced != _trace_key(spec) or graph.fixed_micro_batch_size:
            _share_trace(case.assignment)
            traced, graph = _trace_key(spec), in_child(_graph_of, case.assignment)
        plan = in_child(placement.plan, graph, case.topology, spec, _PLANNING_SECONDS)
        stages = range(len(plan.stages)) if case.stages is None else case.stages
        ranks = [run_rank(case, plan, stage % len(plan.stages)) for stage in stages]
        print(Rehearsal(plan=plan, ranks=ranks).model_dump_json(), file=results, flush=True)


if __name__ == "__main__":
    main()
