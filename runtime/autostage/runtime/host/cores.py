"""Gives each rank its own share of the cores, so that their thread pools do not fight."""

import os
from dataclasses import dataclass


@dataclass
class CoreShare:
    """The number of threads that one rank may use, and the cores to pin it to."""

    threads: int
    cores: list[int] | None
    """None if other pods share the cores, so that the rank is not pinned."""


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_shares(
    ranks: int, cores_per_device: float | None, cores: list[int] | None = None
) -> list[CoreShare]:
    cores = cores or usable_cores()
    each = len(cores) // ranks
    # A pod sees all of its node's cores unless the kubelet has set some aside for it. Pods that each
    # pinned themselves to the first few would all land on the same ones.
    if cores_per_device is not None and cores_per_device * ranks != len(cores):
        return [CoreShare(max(1, min(int(cores_per_device), each)), None)] * ranks
    if each == 0 or not hasattr(os, "sched_setaffinity"):
        return [CoreShare(max(1, each), None)] * ranks
    return [CoreShare(each, cores[index * each : (index + 1) * each]) for index in range(ranks)]


def take_cores(share: CoreShare) -> None:
    import torch  # The launcher divides the cores without it.

    if share.cores is not None:
        os.sched_setaffinity(0, share.cores)
    torch.set_num_threads(share.threads)
