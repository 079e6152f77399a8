"""Traces a job and times it in one process, so that the model is traced once."""

import time
import warnings
from contextlib import suppress
from dataclasses import replace

import torch

from autostage.api.documents.graph import Graph
from autostage.api.documents.profile import Profile
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.program import Program
from autostage.runtime.cuda import gpus
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.host.cores import core_shares, take_cores, usable_cores
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.profiling.request import ProfileRequest, blank_profile, sizes_to_measure, still_holds
from autostage.runtime.profiling.targets import model_targets, op_targets
from autostage.runtime.profiling.trials import run_trials
from autostage.runtime.profiling.update import update_seconds_per_byte
from autostage.runtime.tracer.trace import trace_program
from autostage.runtime.training import Training

_UPDATE_SHARE = 0.1
_GPU_BUDGET_FACTOR = 3
"""A GPU gets more time, since CUDA loads each library and each kernel on its first use."""


def trace_and_measure(
    training: Training, spec: JobSpec, request: ProfileRequest
) -> tuple[Graph, Profile | None]:
    """Returns the job's graph and its profile, which is None if nothing could be timed."""
    cores = usable_cores()
    take_cores(core_shares(request.node.free_devices, None, cores)[0])
    graph, program = trace_program(training, spec)
    if program is None:
        graph.ops[0].timing = 0
    profile = _measured(training, spec, graph, program, request)
    if profile and request.fewest:
        take_cores(core_shares(request.fewest.free_devices, None, cores)[0])
        again = replace(request, node=request.fewest, stored=profile.on_more_cores)
        profile.on_more_cores = _measured(training, spec, graph, program, again)
    return graph, profile


def _measured(
    training: Training, spec: JobSpec, graph: Graph, program: Program | None, request: ProfileRequest
) -> Profile | None:
    profile = blank_profile(graph, spec, request.node)
    if request.stored and still_holds(request.stored, profile):
        return request.stored
    # Training reports a device that does not work, or a model that does not build, with its cause.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        device, sizes = _device(profile), sizes_to_measure(graph, spec, request.node.free_devices)
        if device.type == "cpu":
            keep_freed_memory()
        budget = request.budget_seconds * (1 if device.type == "cpu" else _GPU_BUDGET_FACTOR)
        if program is None:
            targets = model_targets(graph, training, spec, sizes, device)
        else:
            targets = op_targets(graph, program, spec.training.precision, sizes, device)
        model, began = build_deferred(training.model, spec.training.seed).model, time.perf_counter()
        profile.update_seconds_per_byte = update_seconds_per_byte(
            training, model, device, _UPDATE_SHARE * budget
        )
        spent = min(time.perf_counter() - began, _UPDATE_SHARE * budget)
        profile.timings = run_trials(targets, budget - spent)
    return profile if profile.timings else None


def _device(profile: Profile) -> torch.device:
    if profile.cores:
        return torch.device("cpu")
    names = [gpus.product(index) for index in range(gpus.count())]
    device = gpus.select(names.index(profile.device) if profile.device in names else 0)
    torch.accelerator.synchronize(device)  # Starting CUDA takes longer than the whole budget.
    return device
