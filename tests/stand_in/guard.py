"""Gives a CPU-only torch a device guard for CUDA.

Without one, an op on a CUDA tensor that needs a gradient aborts the process, even if the tensor is fake.
"""

import ctypes
from functools import cache

from tests.stand_in.build import guard_library


@cache
def load() -> None:
    """Lasts for the life of the process. Call it before the first backward pass, which counts the devices."""
    import torch

    if torch.version.cuda is None:  # A CUDA build has its own.
        ctypes.CDLL(str(guard_library()), ctypes.RTLD_GLOBAL).stand_in_register_guard()
