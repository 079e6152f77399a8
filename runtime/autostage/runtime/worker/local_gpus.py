"""This machine's GPUs as CUDA numbers them. It runs in a child, since the launcher never starts CUDA."""

from contextlib import suppress

import torch

from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node
from autostage.runtime.cuda.build import require_usable_gpu
from autostage.runtime.launcher.child import LauncherPipe
from autostage.runtime.topology.nvml import read_gpus
from autostage.runtime.topology.visible import among


def cuda_uuids(_launcher: LauncherPipe) -> list[str]:
    """Only CUDA knows what CUDA_VISIBLE_DEVICES leaves, since its numbers need not be NVML's."""
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def local_gpus(launcher: LauncherPipe, host: Node) -> Node:
    """This machine as a GPU node. With mixed cards, each counts as the smallest."""
    for index in range(torch.cuda.device_count()):
        require_usable_gpu(index)
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    if not cards:
        return host.model_copy(update={"free_devices": 0})
    smallest = min(cards, key=lambda card: card.total_memory)
    free = min(torch.cuda.mem_get_info(index)[0] for index in range(len(cards)))
    product = smallest.name.replace(" ", "-")
    gpus = None
    with suppress(UserError):  # The plan then notes that the links are a guess.
        gpus = among(read_gpus(), cuda_uuids(launcher))
    return host.model_copy(
        update={"free_devices": len(cards), "device_memory_bytes": free, "product": product, "gpus": gpus}
    )
