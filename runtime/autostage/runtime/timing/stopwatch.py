"""Times work on a device, and says how much may be put on it."""

import time
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

Result = TypeVar("Result")


def timed(device: torch.device, work: Callable[[], Result]) -> tuple[float, Result]:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    began = time.perf_counter()
    result = work()
    wait(device)
    return time.perf_counter() - began, result


def spare_bytes(device: torch.device) -> int:
    """Returns the memory that one measurement's tensors may take, leaving room for an op's temporaries."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0] // 4
    # A container's limit does not show in the free memory.
    return min(psutil.virtual_memory().available // 8, 2**30)
