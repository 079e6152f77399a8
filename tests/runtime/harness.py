"""Runs jobs on real ranks, and the plain PyTorch loop that they must match."""

import contextlib
import importlib
import json
from collections import UserDict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.resources.job import JobSpec
from autostage.runtime import local
from autostage.runtime.launcher import launcher
from autostage.runtime.weights.stored_files import read_tensors
from tests import gpus
from tests.stand_in.events import Events

ROOT = Path(__file__).parents[2]
TOLERANCE = 1e-4
_WITH_BATCH_NORM = {
    "zoo:resnet",
    "zoo:unet",
    "zoo:inception",
    "compiled_jobs:normalised",
    "tests.runtime.capture.test_op_order:entangled",
}
"""They take micro-batches only as groups that the job asks for."""
_UNSEEN_BY_THE_TRACE = {"steps", "checkpoint_every_steps", "max_grad_norm", "loader_workers"}


@dataclass
class Result:
    losses: list[float]
    weights: dict[str, torch.Tensor]
    initial: dict[str, torch.Tensor] | None = None
    """The parameters before training; only the plain loop knows them."""
    model: torch.nn.Module | None = None
    tied: frozenset[str] = frozenset()
    """Further names of the parameters."""
    events: Events | None = None
    """The ranks' syncs and transfers; only the stand-in counts them."""


def job(entrypoint, params=None, *, training=None, device="cpu", **pins):
    """`entrypoint` is a full name, or one in `jobs/`. Unpinned degrees are 1. Too few GPUs skip the test."""
    pins = {"stages": 1, "replicas": 1, "context": 1, "tensor": 1, **pins}
    named = f"zoo:{params['family']}" if entrypoint == "zoo:job" else entrypoint
    if named in _WITH_BATCH_NORM and (passes := pins.get("microbatches", 1)) > 1:
        batch = (training or {}).get("globalBatchSize", 8)
        training = {"microBatchSize": batch // passes // pins["replicas"], **(training or {})}
    spec = JobSpec(
        entrypoint=entrypoint if entrypoint.startswith("tests.") else f"tests.runtime.jobs.{entrypoint}",
        params=params or {},
        training={"steps": 3, "globalBatchSize": 8, "shuffle": False, **(training or {})},
        devices={"type": device},
        parallelism=pins,
    )
    if device == "gpu":
        gpus.need(spec.pinned_devices)
    return Assignment(name="test", spec=spec, code_dirs=[str(ROOT)])


def start(spec):
    """The same fork server serves every test, with the slow imports done once."""
    with contextlib.chdir(ROOT):  # The server finds the module through its working directory.
        local.start(spec, preload=gpus.PRELOAD)


def trace_key(spec):
    """The trace depends on the other pins only for a model that fixes its batch size."""
    seen = {
        "entrypoint": True,
        "params": True,
        "training": True,
        "devices": {"type"},
        "parallelism": {"expert"},
    }
    return spec.model_dump_json(include=seen, exclude={"training": _UNSEEN_BY_THE_TRACE})


def graph_of(assignment):
    spec, key = assignment.spec, trace_key(assignment.spec)
    graph = _graphs().get(key)
    if graph is None or graph.fixed_micro_batch_size:
        start(spec)
        graph = _graphs()[key] = launcher.trace(assignment)
    return graph


@cache
def _graphs():
    return {}


def plan_of(assignment):
    return placement.plan(graph_of(assignment), local.this_machine(assignment.spec), assignment.spec)


def train(assignment, output, plan=None, observe=lambda event: None):
    start(assignment.spec)
    plan = plan or plan_of(assignment)
    with gpus.recording() as events:
        local.train(assignment, plan, output, observe)
    return replace(read_result(output), events=events)


def read_metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def read_result(output):
    weights = read_tensors(Path(output) / "model")
    return Result([record["loss"] for record in read_metrics(output)], weights)


def training_of(assignment):
    module, _, function = assignment.spec.entrypoint.partition(":")
    torch.manual_seed(assignment.spec.training.seed)
    return getattr(importlib.import_module(module), function)(**assignment.spec.params)


def plain_loss(training, model, samples, device="cpu"):
    batch = _moved((training.collate_fn or default_collate)(samples), device)
    if training.loss:
        return training.loss(model, batch)
    result = model(**batch) if isinstance(batch, dict) else model(*batch)
    return getattr(result, "loss", result)


def _moved(batch, device):
    if isinstance(batch, UserDict):  # as a tokenizer returns
        return batch.to(device)
    return batch if device == "cpu" else tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


def plain(assignment, micro_batch_size=None, spoil=None, training=None):
    """One process, one model, no Autostage. `spoil(model)` may damage the gradients of each step.

    A GPU job runs on a GPU, in another process, and its result has no `model`.
    """
    if assignment.spec.devices.type == "gpu":
        return gpus.call(_plain_on_gpu, assignment, micro_batch_size, spoil, training)
    return _plain(assignment, micro_batch_size, spoil, training, "cpu")


def _plain_on_gpu(*arguments):
    result = _plain(*arguments, "cuda")
    return Result(
        result.losses, _moved_to_host(result.weights), _moved_to_host(result.initial), tied=result.tied
    )


def _moved_to_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _plain(assignment, micro_batch_size, spoil, training, device):
    training, settings = training or training_of(assignment), assignment.spec.training
    torch.manual_seed(settings.seed)
    model = training.model().train()
    if training.weights:
        model.load_state_dict(load_file(training.weights), strict=False)
    if device != "cpu":
        model.to(device)
    initial = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = training.optimizer(list(model.named_parameters()))
    scheduler = training.scheduler(optimizer) if training.scheduler else None
    data, batch, losses = list(training.dataset), settings.global_batch_size, []
    size = micro_batch_size or batch
    for step in range(settings.steps):
        samples = [data[position % len(data)] for position in range(step * batch, (step + 1) * batch)]
        losses.append(0.0)
        for first in range(0, batch, size):
            with torch.autocast(device, torch.bfloat16, enabled=settings.precision == "bf16"):
                loss = plain_loss(training, model, samples[first : first + size], device) * size / batch
            loss.backward()
            losses[-1] += loss.item()
        if spoil:
            spoil(model)
        if settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
    tied = frozenset(dict(model.named_parameters(remove_duplicate=False)).keys() - initial.keys())
    return Result(losses, model.state_dict(), initial, model, tied)


def update_error(actual, expected):
    """Relative L2 error of the weight updates."""
    error = sum((actual.weights[n] - expected.weights[n]).double().square().sum() for n in expected.initial)
    size = sum((expected.weights[n] - p).double().square().sum() for n, p in expected.initial.items())
    return float((error / size).sqrt())


def assert_matches(actual, expected, tolerance=TOLERANCE):
    assert actual.weights.keys() == expected.weights.keys()
    torch.testing.assert_close(actual.losses, expected.losses, rtol=tolerance, atol=0)
    assert update_error(actual, expected) < tolerance
    for name in expected.weights.keys() - expected.initial.keys() - expected.tied:
        own, buffer = actual.weights[name], expected.weights[name].double()
        error = (own - buffer).where(own != buffer, 0)  # A mask's infinities must be equal.
        assert error.norm() <= tolerance * buffer.nan_to_num(posinf=0, neginf=0).norm(), name


def check(assignment, output, plan=None):
    """Trains under a plan, and compares with the plain loop as the design defines a match."""
    plan = plan or plan_of(assignment)
    actual = train(assignment, output, plan)
    expected = plain(assignment, assignment.spec.training.micro_batch_size)
    assert_matches(actual, expected)
    return actual, expected


def cut_at(plan, *cuts):
    """The same plan with its chunks' borders moved."""
    borders = [0, *cuts, plan.chunks[-1].stop]
    chunks = [
        c.model_copy(update={"start": borders[i], "stop": borders[i + 1]}) for i, c in enumerate(plan.chunks)
    ]
    return plan.model_copy(update={"chunks": chunks})
