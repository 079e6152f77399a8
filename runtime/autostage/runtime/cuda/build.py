"""What this process's torch was built for, and whether a GPU of this machine can run it."""

import os
from pathlib import Path

import torch

from autostage.api.documents.reports import BAD_SETUP, NO_GPU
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


def missing_gpu(index: int) -> UserError:
    """A build without CUDA is the image's fault, and no other node would help."""
    if not torch.backends.cuda.is_built():
        return UserError(
            f"this process needs a GPU, but torch {torch.__version__} was built without CUDA; use a CUDA "
            "build of torch, or set devices.type to cpu",
            BAD_SETUP,
        )
    return UserError(
        f"this process needs GPU {index}, but torch {torch.__version__} sees {torch.cuda.device_count()}; "
        "check the node's driver and device plugin, and leave CUDA_VISIBLE_DEVICES unset",
        NO_GPU,
    )


def require_usable_gpu(index: int) -> None:
    """Starts CUDA. NVML counts GPUs even where CUDA cannot use them."""
    build = this_build()
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError:
        if not (problem := _driver_problem(build)):
            raise
    else:
        problem = build.kernel_problem(f"{major}.{minor}")
    if problem:
        raise UserError(f"torch {torch.__version__} cannot use GPU {index}: {problem}", BAD_SETUP)


def _driver_problem(build: CudaBuild) -> str | None:
    try:
        node = read_gpus()
    except UserError:
        return None
    return build.driver_problem(node.driver_version, node.cuda_version)
