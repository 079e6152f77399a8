"""One rank of a probe. Trials take turns, and a rank sleeps through those that it has no part in."""

import socket
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import torch
import torch.distributed as dist

from autostage.api.documents.reports import PEER_LOST
from autostage.api.errors import UserError
from autostage.api.probe import Finding, ProbeAssignment, ProbeResult, Trial
from autostage.runtime.cuda import gpus
from autostage.runtime.host.allocator import keep_freed_memory
from autostage.runtime.host.cores import CoreShare, take_cores
from autostage.runtime.launcher.child import LauncherPipe
from autostage.runtime.probing.sampling import trials_of
from autostage.runtime.probing.timing import run_trial
from autostage.runtime.user_code.frames import summary

_BASE_TIMEOUT_SECONDS = 60


def probe_rank(
    launcher: LauncherPipe,
    assignment: ProbeAssignment,
    rank: int,
    local_rank: int,
    cores: CoreShare,
    listener: socket.socket | None,
) -> ProbeResult | None:
    """Runs this rank's part of all trials. Rank 0 has the `listener`, and returns the result."""
    take_cores(cores)
    keep_freed_memory()
    device = _device(assignment, local_rank)
    timeout = timedelta(seconds=_BASE_TIMEOUT_SECONDS + 3 * assignment.trial_seconds)
    store = _join(assignment, rank, listener, timeout)
    trials, findings = trials_of(assignment), []
    for index, trial in enumerate(trials):
        if listener:
            launcher.send(f"Trial {index + 1} of {len(trials)}: {_describe(assignment, trial)}")
        try:
            if rank in trial.ranks:
                own = dist.PrefixStore(f"trial/{index}", store)
                finding = run_trial(trial, rank, device, own, assignment.trial_seconds, timeout)
                if rank == trial.ranks[0]:
                    store.set(f"finding/{index}", finding.model_dump_json())
            findings.append(Finding.model_validate_json(store.get(f"finding/{index}")))
        except RuntimeError as error:
            raise UserError(
                f"the {_describe(assignment, trial)} failed: {summary(error)}; "
                "check that these pods run, and can reach each other on every port",
                PEER_LOST,
            ) from None
    with suppress(RuntimeError):  # The store ends with rank 0, which may be before its answer arrives.
        store.set(f"left/{rank}", "")
    if listener is None:
        return None
    store.wait([f"left/{other}" for other in range(len(assignment.pods_by_rank()))])
    return ProbeResult(
        device_type=assignment.device_type,
        network_profile=assignment.network_profile,
        pods=assignment.pods,
        measured_at=datetime.now(UTC).replace(microsecond=0),
        findings=findings,
    )


def _describe(assignment: ProbeAssignment, trial: Trial) -> str:
    pods = assignment.pods_by_rank()
    nodes = dict.fromkeys(pods[rank].node for rank in trial.ranks)
    return f"{trial.pattern} among {len(trial.ranks)} ranks on {', '.join(nodes)}"


def _device(assignment: ProbeAssignment, local_rank: int) -> torch.device:
    if assignment.device_type == "cpu":
        return torch.device("cpu")
    if local_rank >= gpus.count():
        raise UserError(
            f"the probe needs GPU {local_rank}, but torch {torch.__version__} sees "
            f"{gpus.count()}; use a CUDA build of torch, or pass --devices cpu",
            "NoGPU",
        )
    return gpus.select(local_rank)


def _join(
    assignment: ProbeAssignment, rank: int, listener: socket.socket | None, timeout: timedelta
) -> dist.Store:
    pods, deadline = assignment.pods_by_rank(), time.monotonic() + assignment.join_seconds

    def pause(missing: int, hint: str = "") -> None:
        if time.monotonic() > deadline:
            late = f"the pod on {pods[missing].node} did not join in {assignment.join_seconds:g} s"
            raise UserError(late + hint, PEER_LOST)
        time.sleep(0.1)

    host = listener.getsockname()[0] if listener else assignment.rendezvous_host
    while listener is None:
        try:
            socket.create_connection((host, assignment.rendezvous_port), timeout=5).close()
            break
        except OSError as error:  # A Service's name resolves only some time after its pod starts.
            pause(0, f" at {host}:{assignment.rendezvous_port} ({error})")
    try:
        store = dist.TCPStore(
            host,
            assignment.rendezvous_port,
            is_master=listener is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.fileno() if listener else None,
        )
        store.set(f"joined/{rank}", "")
        for other in range(len(pods)):
            while not store.check([f"joined/{other}"]):
                pause(other)
    except RuntimeError as error:
        raise UserError(f"the pod on {pods[0].node} has gone: {summary(error)}", PEER_LOST) from None
    return store
