"""The functions that the launcher runs in its children: trace a job, measure its ops, or train one rank."""

import logging
import warnings

import torch

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.profile import Profile
from autostage.runtime.cuda import gpus
from autostage.runtime.cuda.build import this_build
from autostage.runtime.entrypoint import load_training
from autostage.runtime.host.cores import take_cores
from autostage.runtime.launcher.child import LauncherPipe, explain
from autostage.runtime.launcher.launcher import CheckpointSaved, RankTask
from autostage.runtime.launcher.stall import StillWorking
from autostage.runtime.profiling.measure import trace_and_measure
from autostage.runtime.profiling.request import ProfileRequest
from autostage.runtime.tracer.trace import trace
from autostage.runtime.trackers.session import require_installed
from autostage.runtime.trainer.loop import Trainer, TrainerCallbacks
from autostage.runtime.training import Training
from autostage.runtime.worker.rendezvous import join_gang, open_store
from autostage.runtime.worker.watchdog import Watchdog


def trace_job(_launcher: LauncherPipe, assignment: Assignment) -> Graph:
    graph = trace(_load_checked(assignment), assignment.spec)
    if assignment.spec.devices.type == "gpu":
        build = this_build()
        graph.cuda_version, graph.cuda_architectures = build.version, build.architectures
    return graph


def measure_job(
    _launcher: LauncherPipe, assignment: Assignment, request: ProfileRequest
) -> tuple[Graph, Profile | None]:
    return trace_and_measure(_load_checked(assignment), assignment.spec, request)


def train_rank(launcher: LauncherPipe, task: RankTask) -> None:
    take_cores(task.cores)
    if task.rank:  # Every rank would repeat the same warnings.
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
    device = _device(task)
    store = open_store(task)
    watchdog = Watchdog(task, launcher.exit)

    def tick() -> None:
        watchdog.tick()
        if task.local_rank == 0:
            launcher.send(StillWorking())

    for_the_pod = launcher.send if task.local_rank == 0 else lambda _: None
    callbacks = TrainerCallbacks(
        progress=for_the_pod,
        measured=for_the_pod,
        saved=lambda step: for_the_pod(CheckpointSaved(step)),
        say=launcher.send if task.rank == 0 else lambda _: None,
        tick=tick,
        stop_requested=lambda: launcher.stop_requested,
    )
    try:
        watchdog.start()
        # Before the gang forms, so that the entrypoint sees one process, as it did in the tracer.
        training = load_training(task.assignment)
        parallel, grad_sync = join_gang(task, store, device)
        Trainer(task.assignment, training, parallel, grad_sync, callbacks).run()
    except Exception as error:
        launcher.exit(watchdog.failed(explain(error)))
    watchdog.finished()


def _load_checked(assignment: Assignment) -> Training:
    training = load_training(assignment)
    require_installed(assignment.spec.training.log_to)
    return training


def _device(task: RankTask) -> torch.device:
    if task.assignment.spec.devices.type == "cpu":
        return torch.device("cpu")
    if task.local_rank >= gpus.count():
        raise gpus.missing_gpu(task.local_rank)
    gpus.require_usable(task.local_rank)
    return gpus.select(task.local_rank)
