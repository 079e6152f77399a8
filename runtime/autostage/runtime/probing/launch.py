"""Starts one pod's ranks of a probe. Like the launcher, it never imports torch."""

import os
import socket
from collections.abc import Callable
from ipaddress import ip_address

import psutil

from autostage.api.documents.reports import STOPPED
from autostage.api.errors import UserError
from autostage.api.probe import ProbeAssignment, ProbeResult
from autostage.runtime.cuda.environment import VISIBLE_DEVICES
from autostage.runtime.host.cores import core_shares
from autostage.runtime.launcher import launcher
from autostage.runtime.topology.visible import ordered_gpus

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")

_RANK = "autostage.runtime.probing.rank"


def warm_up() -> None:
    launcher.warm_up([_RANK], for_jobs=False)


def probe_pod(
    assignment: ProbeAssignment, pod: int, address: str, say: Callable[[str], None]
) -> ProbeResult | None:
    """Runs one pod's ranks. Only the first pod returns the result. If it is alone, port 0 means any port."""
    if pod:
        return _run(assignment, pod, address, None, say)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, assignment.rendezvous_port), family=family)
    except OSError as error:
        raise UserError(f"cannot listen on {address}:{assignment.rendezvous_port}: {error}") from None
    with listener:
        bound = assignment.model_copy(update={"rendezvous_port": listener.getsockname()[1]})
        return _run(bound, pod, address, listener, say)


def _run(
    assignment: ProbeAssignment,
    pod: int,
    address: str,
    listener: socket.socket | None,
    say: Callable[[str], None],
) -> ProbeResult | None:
    ranks = assignment.ranks_by_pod()[pod]
    tasks = {
        f"rank {rank} of the probe": (
            f"{_RANK}:probe_rank",
            (assignment, rank, local, share, None if rank else listener),
        )
        for local, (rank, share) in enumerate(
            zip(ranks, core_shares(len(ranks), assignment.cores_per_device), strict=True)
        )
    }
    environment = _interfaces(address)
    try:
        if assignment.device_type == "gpu" and (order := ordered_gpus(len(ranks), _cuda_uuids)):
            environment[VISIBLE_DEVICES] = order
        results = launcher.call_all(tasks, lambda event: say(str(event)), environment)
    except UserError as error:
        if error.reason == STOPPED:
            raise UserError("The probe was stopped.", STOPPED) from None
        raise
    return next(filter(None, results), None)


def _cuda_uuids() -> list[str]:
    return launcher.call("autostage.runtime.worker.local_gpus:cuda_uuids")


def _interfaces(address: str) -> dict[str, str]:
    """Returns variables that select the interface of `address`; gloo would follow the host's name."""
    own = "127.0.0.1" if ip_address(address).is_loopback else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return {key: os.environ.get(key, name) for key in INTERFACE_VARIABLES}
    return {}
