"""A probe of this machine: one pod, without Kubernetes."""

import os
from collections.abc import Callable
from statistics import fmean

import psutil

from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node
from autostage.api.probe import ProbeAssignment, ProbePod, ProbeResult
from autostage.api.resources.job import DeviceType
from autostage.runtime.host.cores import usable_cores
from autostage.runtime.launcher import launcher
from autostage.runtime.probing.launch import INTERFACE_VARIABLES, probe_pod, warm_up

_MAX_CPU_RANKS = 4
_BUSY_PERCENT = 50


def is_busy() -> bool:
    """Returns whether the cores that the ranks would get are mostly in use."""
    percents, ours = psutil.cpu_percent(0.2, percpu=True), usable_cores()
    return fmean([percents[core] for core in ours if core < len(percents)] or percents) > _BUSY_PERCENT


def probe_this_machine(
    device_type: DeviceType | None, ranks: int | None, trial_seconds: float, say: Callable[[str], None]
) -> ProbeResult:
    for name in INTERFACE_VARIABLES:  # A local run stays on loopback, whatever these say.
        os.environ.pop(name, None)
    warm_up()
    gpus = Node(name="local", free_devices=0, free_memory_bytes=0)
    if device_type != "cpu":
        gpus = launcher.call("autostage.runtime.worker.local_gpus:local_gpus", gpus)
    device_type = device_type or ("gpu" if gpus.free_devices > 1 else "cpu")
    if device_type == "cpu":
        pod = ProbePod(node=gpus.name, ranks=ranks or max(min(len(usable_cores()), _MAX_CPU_RANKS), 2))
    elif gpus.free_devices >= (ranks or 2):
        pod = ProbePod(node=gpus.name, ranks=ranks or gpus.free_devices, product=gpus.product)
    else:
        raise UserError(
            f"the probe needs {ranks or 2} GPUs, and torch finds {gpus.free_devices} on this machine; "
            "pass --devices cpu, or --cluster",
            "NoGPU",
        )
    assignment = ProbeAssignment(
        device_type=device_type, pods=[pod], rendezvous_port=0, trial_seconds=trial_seconds
    )
    result = probe_pod(assignment, 0, "127.0.0.1", say)
    assert result
    return result
