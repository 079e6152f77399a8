"""What this process's torch was built for, and whether a GPU of this machine can run it."""

import os
from pathlib import Path

import torch

from autostage.api.errors import UserError
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.runtime.topology.nvml import read_gpus

_COMPATIBILITY_FOLDER = "/usr/local/cuda/compat"


def this_build() -> CudaBuild:
    """It needs no GPU, without which torch 2.11's `get_arch_list` is empty."""
    if torch.version.cuda is None:
        return CudaBuild()
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    version = None if _brings_its_own_driver() else torch.version.cuda
    return CudaBuild(version=version, architectures=flags.split())


def _brings_its_own_driver() -> bool:
    """NVIDIA's forward compatibility package lets a build run on some older drivers. Only a try tells."""
    searched = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if "compat" in path]
    return any(any(Path(path).rglob("libcuda.so.*")) for path in (_COMPATIBILITY_FOLDER, *searched))


def driver_problem(build: CudaBuild) -> str | None:
    try:
        node = read_gpus()
    except UserError:
        return None
    return build.driver_problem(node.driver_version, node.cuda_version)
