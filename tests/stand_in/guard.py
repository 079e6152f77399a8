"""Gives a CPU-only torch a device guard for CUDA.

Without one, an op on a CUDA tensor that needs a gradient aborts the process, even if the tensor is fake.
"""

import ctypes
from functools import cache
from pathlib import Path

from tests.stand_in.build import library


def build() -> Path:
    return library("guard", ["guard.h", "guard.cpp"])


@cache
def load() -> None:
    """Lasts for the life of the process. Call it before the first backward pass, which counts the devices."""
    import torch

    if torch.version.cuda is None:  # A CUDA build has its own.
        ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL).stand_in_register_guard()
