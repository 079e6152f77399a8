"""This machine's GPUs as CUDA numbers them. It runs in a child, since the launcher never starts CUDA."""

from contextlib import suppress

import torch

from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node
from autostage.runtime.cuda import gpus
from autostage.runtime.launcher.child import LauncherPipe
from autostage.runtime.topology.nvml import read_gpus
from autostage.runtime.topology.visible import among


def cuda_uuids(_launcher: LauncherPipe) -> list[str]:
    """Returns the visible GPUs' UUIDs. Only CUDA knows them, since its numbers need not be NVML's."""
    return [gpus.uuid(index) for index in range(gpus.count())]


def local_gpus(launcher: LauncherPipe, host: Node) -> Node:
    """This machine as a GPU node. With mixed cards, each counts as the smallest."""
    indices = range(gpus.count())
    if not indices:
        return host.model_copy(update={"free_devices": 0})
    for index in indices:
        gpus.require_usable(index)
    links = None
    with suppress(UserError):  # The plan then notes that the links are a guess.
        links = among(read_gpus(), cuda_uuids(launcher))
    update = {
        "free_devices": len(indices),
        "device_memory_bytes": min(torch.accelerator.get_memory_info(index)[0] for index in indices),
        "product": gpus.product(min(indices, key=gpus.total_memory_bytes)),
        "gpus": links,
    }
    return host.model_copy(update=update)
