"""Starts the tracer and the ranks as child processes, and turns their ends into one result.

The launcher itself never imports torch, so it answers probes and signals at once. Its children
are forked from one server that has imported torch for them all.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.measurements import Measurements
from autostage.api.documents.reports import (
    AGGREGATOR_LOST,
    BAD_NODE,
    BAD_SETUP,
    CUDA_ERROR,
    NCCL_ERROR,
    OUT_OF_MEMORY,
    PEER_LOST,
    STOPPED,
    Progress,
)
from autostage.api.errors import UserError
from autostage.runtime.cuda import environment as cuda_environment
from autostage.runtime.host.allocator import let_freed_blocks_merge
from autostage.runtime.host.cores import CoreShare, core_shares
from autostage.runtime.launcher.native_output import NativeOutput, redirect_native_output
from autostage.runtime.launcher.stall import StallDetector, StillWorking
from autostage.runtime.topology.visible import ordered_gpus

Observer = Callable[[Progress | str], None]
"""Gets each step's progress, and sentences for the user."""

AGGREGATOR = "aggregator"
"""The first word of an aggregator's name; see `describe_member`."""

_CONTEXT = multiprocessing.get_context("forkserver")
# After one rank fails, its peers get this long to finish a save or to report a better cause.
_GRACE_SECONDS = 3.0
_LIKELY_EFFECTS = {NCCL_ERROR: 1, STOPPED: 2, PEER_LOST: 3}
"""The higher, the more likely that a failure only follows from another rank's."""
_DEVICE_REASONS = (BAD_NODE, BAD_SETUP, CUDA_ERROR, NCCL_ERROR, OUT_OF_MEMORY)
_Task = tuple[str, tuple[Any, ...]]


@dataclass
class TaskFinished:
    """A child's last message when it succeeds, with its function's result."""

    result: Any


@dataclass
class CheckpointSaved:
    """A rank's message that the newest checkpoint is now of this step."""

    step: int


class AggregatorReady:
    """An aggregator's message that it has connected to its ranks."""


MeasurementObserver = Callable[[Measurements | CheckpointSaved], None]


@dataclass
class RankTask:
    """What one rank's process is started with."""

    assignment: Assignment
    rank: int
    local_rank: int
    cores: CoreShare
    listener: socket.socket | None
    """Bound already, for rank 0 to serve the rendezvous on."""


@dataclass
class _Child:
    name: str
    pipe: Connection
    process: Any
    output: NativeOutput


def warm_up(extra_modules: Sequence[str] = (), for_jobs: bool = True) -> None:
    """Starts importing torch in the background. Children get the environment as it is now."""
    _fix_hash_seed()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    cuda_environment.set_defaults()
    let_freed_blocks_merge()
    base = "autostage.runtime.worker.preload" if for_jobs else "autostage.runtime.launcher.child"
    _CONTEXT.set_forkserver_preload([base, *extra_modules])
    multiprocessing.forkserver.ensure_running()


def _fix_hash_seed() -> None:
    """Makes sets of strings iterate alike in all pods. The fork server reads the seed when it starts."""
    if not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        os.environ["PYTHONHASHSEED"] = "0"


def call(function: str, *arguments: Any) -> Any:
    """Runs `module:function` in a child, where tenant code cannot disturb this process."""
    tasks = {"the tracer": (function, arguments)}
    return _supervise(tasks, lambda _: None, stall_detector=None, environment={})[0]


def call_all(tasks: Mapping[str, _Task], observe: Observer, environment: Mapping[str, str]) -> list[Any]:
    """Runs each named `(module:function, arguments)` in a child. The results are in no order."""
    return _supervise(tasks, observe, stall_detector=None, environment=environment)


def trace(assignment: Assignment) -> Graph:
    return call("autostage.runtime.worker.tasks:trace_job", assignment)


def train(
    assignment: Assignment,
    pod: int,
    listener: socket.socket | None,
    observe: Observer,
    measured: MeasurementObserver = lambda _: None,
) -> None:
    """Runs one pod's ranks to their end. Raises the `UserError` that best explains a failure."""
    assert assignment.plan
    ranks = assignment.plan.pods[pod].ranks
    shares = core_shares(len(ranks), assignment.cores_per_device)
    tasks: dict[str, _Task] = {
        describe_member(assignment, rank): (
            "autostage.runtime.worker.tasks:train_rank",
            (RankTask(assignment, rank, local, share, listener if rank == 0 else None),),
        )
        for local, (rank, share) in enumerate(zip(ranks, shares, strict=True))
    }
    for index in range(len(assignment.plan.exchange.aggregators) if assignment.aggregates_here else 0):
        tasks |= _aggregator(assignment, index)
    environment = _gpu_environment(assignment, len(ranks))
    _supervise(tasks, observe, StallDetector(assignment.spec.training), environment, measured)


def aggregate(assignment: Assignment, index: int, observe: Observer) -> None:
    """Runs one aggregator until its ranks have gone. It outlasts a first signal, so that they can save."""
    _supervise(_aggregator(assignment, index), observe, stall_detector=None, environment={})


def _aggregator(assignment: Assignment, index: int) -> dict[str, _Task]:
    assert assignment.plan
    name = describe_member(assignment, assignment.plan.devices + index)
    return {name: ("autostage.runtime.worker.aggregation:serve", (assignment, index))}


def _gpu_environment(assignment: Assignment, ranks: int) -> dict[str, str]:
    """Orders the visible GPUs so that neighbouring ranks are well linked. Local rank i takes device i."""
    if assignment.spec.devices.type != "gpu":
        return {}
    order = ordered_gpus(ranks, lambda: call("autostage.runtime.worker.local_gpus:cuda_uuids"))
    return {cuda_environment.VISIBLE_DEVICES: order} if order else {}


def describe_member(assignment: Assignment, rank: int) -> str:
    """Names a rank or an aggregator, with its node. Aggregators are numbered after the ranks."""
    assert assignment.plan
    if (index := rank - assignment.plan.devices) >= 0:
        return f"{AGGREGATOR} {index} (on {assignment.plan.exchange.aggregators[index]})"
    node = next(pod.node for pod in assignment.plan.pods if rank in pod.ranks)
    return f"rank {rank} (stage {assignment.plan.dims.position(rank).stage}, on {node})"


def _start(name: str, task: _Task, environment: Mapping[str, str]) -> _Child:
    (ours, theirs), (read, written) = _CONTEXT.Pipe(), _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_child, args=(theirs, written, task, environment))
    _fix_hash_seed()
    process.start()
    theirs.close()
    written.close()
    return _Child(name, ours, process, NativeOutput(read))


def _child(pipe: Connection, output: Connection, task: _Task, environment: Mapping[str, str]) -> None:
    redirect_native_output(output)
    os.environ.update(environment)  # CUDA reads it on first use, which the fork server has not made.
    from autostage.runtime.launcher.child import run_child

    run_child(pipe, *task)


@contextmanager
def _on_stop_signals(handler: Callable[[], None]) -> Iterator[None]:
    previous = {
        number: signal.signal(number, lambda *_: handler()) for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _supervise(
    tasks: Mapping[str, _Task],
    observe: Observer,
    stall_detector: StallDetector | None,
    environment: Mapping[str, str],
    measured: MeasurementObserver = lambda _: None,
) -> list[Any]:
    """Runs each task in a child, and returns their results or raises the likeliest cause of a failure.

    It passes on the children's messages and this process's stop signals. Only training has a
    `stall_detector`.
    """
    running: dict[Connection, _Child] = {}
    results, failures, stops = [], list[UserError](), list[None]()
    deadline, training, stop_forwarded = None, False, False
    with _on_stop_signals(lambda: stops.append(None)):
        try:
            for name, task in tasks.items():
                child = _start(name, task, environment)
                running[child.pipe] = child
            while running and (deadline is None or time.monotonic() < deadline):
                # Before the first step there is nothing to save, and a second signal means "now".
                if stops and not (training and len(stops) == 1):
                    raise UserError("stopped at once; the newest checkpoint, if any, still holds", STOPPED)
                if stops and not stop_forwarded:
                    stop_forwarded = True
                    observe("Stopping after this step. A second signal stops at once.")
                    for pipe in running:
                        with suppress(OSError):
                            pipe.send(STOPPED)
                others = (end for c in running.values() for end in (c.process.sentinel, c.output.pipe))
                wait([*running, *others], timeout=0.2)
                for pipe, child in list(running.items()):
                    child.output.relay()
                    for event in _events(pipe, child.name, child.process):
                        if isinstance(event, Measurements | CheckpointSaved):
                            measured(event)
                            continue
                        if isinstance(event, AggregatorReady):
                            training |= stall_detector is None
                            continue
                        if stall_detector:
                            stall_detector.moved(event.step_seconds if isinstance(event, Progress) else 0)
                        if isinstance(event, StillWorking):
                            continue
                        if isinstance(event, Progress | str):
                            training |= isinstance(event, Progress)
                            observe(event)
                            continue
                        _end(running.pop(pipe))
                        if isinstance(event, TaskFinished):
                            results.append(event.result)
                        else:
                            event = _attributed(child.name, child.output.explain(event))
                            failures.append(event)
                            if event.reason != STOPPED and deadline is None:
                                deadline = time.monotonic() + _GRACE_SECONDS
                if stall_detector and not failures:
                    stall_detector.check()
        finally:
            for child in running.values():
                _end(child)
    if failures:
        raise min(failures, key=lambda failure: _LIKELY_EFFECTS.get(failure.reason, 0))
    return results


def _attributed(name: str, error: UserError) -> UserError:
    """Names the process, and with it the node, where that helps."""
    aggregator = name.startswith(AGGREGATOR) and error.reason != PEER_LOST
    if not (aggregator or error.reason in _DEVICE_REASONS):
        return error
    message = error.message if error.message.startswith(name) else f"{name} failed: {error.message}"
    return UserError(message, AGGREGATOR_LOST if aggregator else error.reason, details=error.details)


def _events(pipe: Connection, name: str, process: Any) -> Iterator[Any]:
    """Yields the messages that the child has sent, and an error if it has died without a result."""
    alive = process.is_alive()
    try:
        while pipe.poll():
            event = pipe.recv()
            yield event
            if isinstance(event, TaskFinished | UserError):
                return
        if alive:
            return
    except (EOFError, OSError):
        process.join(5)
    code = process.exitcode or 0
    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    hint = "; if nobody killed it, it ran out of memory" if code == -signal.SIGKILL else ""
    yield UserError(f"{name} {ending}{hint}", "ProcessDied")


def _end(child: _Child) -> None:
    child.process.kill()
    child.process.join()
    child.pipe.close()
    child.output.close()
