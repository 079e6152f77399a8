"""Runs one trial among its own ranks, over gloo on CPUs and NCCL on GPUs."""

import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from autostage.api.hardware.topology import Speed
from autostage.api.probe import Finding, Trial
from autostage.runtime.cuda.nccl import backend_for
from autostage.runtime.probing.sizing import measure_link

_LARGEST_BYTES = {"cpu": 2**24, "cuda": 2**28}
"""Beyond these, rates no longer rise."""


def run_trial(
    trial: Trial, rank: int, device: torch.device, store: dist.Store, seconds: float, timeout: timedelta
) -> Finding:
    """Times one trial, in a group of just its ranks, so that a large gang need not connect all pairs."""
    members, largest = len(trial.ranks), _LARGEST_BYTES[device.type]
    backend = "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend_for(device)}"
    # The trial's ranks are the whole world here: a probe has no plan, and so no `ParallelDims`.
    dist.init_process_group(
        backend, store=store, rank=trial.ranks.index(rank), world_size=members, timeout=timeout
    )
    data = torch.zeros(largest // 4, dtype=torch.float32, device=device)
    reading = measure_link(partial(_time_calls, trial, data), seconds, largest)
    dist.destroy_process_group()
    rate = reading.size_bytes / reading.transfer_seconds
    if trial.pattern == "all-reduce":
        rate, latency = rate * 2 * (members - 1) / members, reading.call_seconds
    else:
        rate, latency = rate * members / 2, reading.call_seconds / 2
    speed = Speed(bytes_per_second=rate, latency_seconds=latency)
    return Finding(**dict(trial), speed=speed, size_bytes=reading.size_bytes)


def _time_calls(trial: Trial, data: torch.Tensor, size_bytes: int, calls: int) -> float:
    numbers = size_bytes // data.element_size()
    _slowest(0.0)  # All start together.
    # A rate limiter lets a burst through after a pause, and TCP starts slowly after one.
    _call(trial, data[: max(numbers // 4, 1)], 1)
    start = time.perf_counter()
    _call(trial, data[:numbers], calls)
    return _slowest(time.perf_counter() - start) / calls


def _call(trial: Trial, payload: torch.Tensor, calls: int) -> None:
    position, receipt = dist.get_rank(), payload[:1]
    for _ in range(calls):
        if trial.pattern == "all-reduce":
            dist.all_reduce(payload)
        elif position % 2 == 0:
            dist.send(payload, position + 1)
            dist.recv(receipt, position + 1)  # A send returns while its data is still in buffers.
        else:
            dist.recv(payload, position - 1)
            dist.send(receipt, position - 1)
    if not payload.is_cpu:
        torch.accelerator.synchronize()


def _slowest(seconds: float) -> float:
    value = torch.tensor([seconds], dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()
