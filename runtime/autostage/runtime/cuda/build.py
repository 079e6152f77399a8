"""What this process's torch was built for, and whether a GPU of this machine can run it."""

import os
from pathlib import Path

import torch

from autostage.api.errors import UserError
from autostage.api.hardware.cuda_build import CudaBuild
from autostage.runtime.topology.nvml import read_gpus

_COMPATIBILITY_FOLDER = "/usr/local/cuda/compat"


def this_build() -> CudaBuild:
    """Describes this torch build. It avoids `get_arch_list`, which in torch 2.11 is empty without a GPU."""
    if torch.version.cuda is None:
        return CudaBuild()
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    version = None if _brings_its_own_driver() else torch.version.cuda
    return CudaBuild(version=version, architectures=flags.split())


def _brings_its_own_driver() -> bool:
    """Whether the image has NVIDIA's forward compatibility package.

    With it a build runs on some older drivers, and only trying shows which.
    """
    searched = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if "compat" in path]
    return any(any(Path(path).rglob("libcuda.so.*")) for path in (_COMPATIBILITY_FOLDER, *searched))


def driver_problem(build: CudaBuild) -> str | None:
    try:
        node = read_gpus()
    except UserError:
        return None
    return build.driver_problem(node.driver_version, node.cuda_version)
