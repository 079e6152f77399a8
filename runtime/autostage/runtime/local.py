"""Runs a job on this machine, through the same tracer and launcher as its pods."""

import fcntl
import os
import socket
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.api.errors import UserError
from autostage.api.hardware.topology import AggregationPoint, Node, Topology
from autostage.api.resources.job import JobSpec
from autostage.runtime.host.cores import usable_cores
from autostage.runtime.launcher import launcher
from autostage.runtime.launcher.folder_check import check_early
from autostage.runtime.profiling.request import ProfileRequest


def start(spec: JobSpec, preload: Sequence[str] = ()) -> None:
    """Sets the template's literal environment variables, and starts importing torch."""
    for variable in spec.trainer.get("env") or ():
        if "value" in variable:
            os.environ[variable["name"]] = str(variable["value"])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    launcher.warm_up(preload)


def this_machine(spec: JobSpec, device_memory_bytes: int | None = None) -> Topology:
    """Returns this machine as a `Topology`. `device_memory_bytes` is the limit of each CPU device."""
    cores = len(usable_cores())
    # Ranks beyond the cores only slow each other down, so there are no more than the job needs.
    devices = max(spec.min_devices, min(cores, spec.max_devices))
    node = Node(
        name="local",
        free_devices=devices,
        free_memory_bytes=psutil.virtual_memory().available,
        cores_per_device=cores // devices or cores / devices,
        device_memory_bytes=device_memory_bytes,
    )
    if spec.devices.type == "gpu":
        node = launcher.call("autostage.runtime.worker.local_gpus:local_gpus", node)
        if not node.free_devices:
            raise UserError(
                "spec.devices.type is gpu, and torch finds no GPU on this machine; set it to cpu, "
                "or plan for a cluster with `autostage plan --cluster NODES.yaml`",
                "NoGPU",
            )
    pinned = spec.parallelism.gradient_exchange == "aggregator"
    points = [AggregationPoint(name=node.name)] if pinned else []
    return Topology(device_type=spec.devices.type, nodes=[node], aggregation_points=points)


def with_fewest_devices(machine: Topology, spec: JobSpec) -> Topology | None:
    """Returns the machine divided among the job's fewest CPU devices, if that gives each more cores."""
    (node,) = machine.nodes
    cores = len(usable_cores()) // spec.min_devices
    if machine.device_type != "cpu" or cores <= node.cores_per_device:
        return None
    fewest = node.model_copy(update={"free_devices": spec.min_devices, "cores_per_device": cores})
    return machine.model_copy(update={"nodes": [fewest]})


def trace_and_measure(assignment: Assignment, request: ProfileRequest) -> tuple[Graph, Profile | None]:
    """Traces and profiles the job in a child process. If that crashes, it traces without profiling."""
    try:
        return launcher.call("autostage.runtime.worker.tasks:measure_job", assignment, request)
    except UserError as error:
        if error.reason != "ProcessDied":
            raise
    # A kernel may have crashed on made-up values. If it was the user's code, it dies again here.
    return launcher.trace(assignment), None


@contextmanager
def exclusive(output: Path) -> Iterator[None]:
    """Makes the output folder, and keeps a second local run out of it."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(output, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"--output {output} cannot be used as a folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another run is writing to {output}; wait for it, or choose another --output"
            ) from None
        yield
    finally:
        os.close(descriptor)


def check_output(assignment: Assignment, output: Path) -> None:
    """Refuses a job that may not have the folder, before it is traced."""
    check_early(assignment.model_copy(update={"output_dir": str(output.resolve())}))


def train(
    assignment: Assignment,
    plan: Plan,
    output: Path,
    observe: launcher.Observer,
    measured: launcher.MeasurementObserver = lambda _: None,
) -> None:
    """Trains with all ranks on this machine.

    `observe` gets progress and messages, and `measured` gets the `Measurements` and each save.
    """
    assignment = assignment.model_copy(update={"run_id": uuid.uuid4().hex})
    try:
        _attempt(assignment, plan, output, observe, measured)
    except UserError as error:
        if error.reason != AGGREGATOR_LOST or plan.exchange.fallback is None:
            raise
        observe(f"Going on without aggregators, from the newest checkpoint: {error.message}.")
        again = assignment.model_copy(update={"attempt": assignment.attempt + 1})
        _attempt(again, plan.without_slots(), output, observe, measured)


def _attempt(
    assignment: Assignment,
    plan: Plan,
    output: Path,
    observe: launcher.Observer,
    measured: launcher.MeasurementObserver,
) -> None:
    # One launcher holds all ranks here, whatever pods the plan would have in a cluster.
    merged = plan.pods[0].model_copy(
        update={"ranks": list(range(plan.devices)), "memory_bytes": sum(p.memory_bytes for p in plan.pods)}
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        update = {
            "plan": plan.model_copy(update={"pods": [merged]}),
            "aggregates_here": True,
            "output_dir": str(output.resolve()),
            "rendezvous_port": listener.getsockname()[1],
        }
        launcher.train(assignment.model_copy(update=update), 0, listener, observe, measured)
