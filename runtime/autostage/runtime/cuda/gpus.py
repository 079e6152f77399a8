"""This process's GPUs: every call for which `torch.accelerator` has no equal.

Streams, events and memory figures go through `torch.accelerator` wherever they are needed.
"""

from functools import cache

import torch

from autostage.api.documents.reports import BAD_SETUP, NO_GPU
from autostage.api.errors import UserError
from autostage.runtime.cuda.build import driver_problem, this_build


def count() -> int:
    """Counts CUDA's devices only. `torch.accelerator` would also count one of another kind, as on a Mac."""
    return torch.cuda.device_count()


def select(index: int) -> torch.device:
    """Makes a GPU the current one, opens its context, and returns it."""
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def disable_tf32() -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def name(index: int) -> str:
    return torch.cuda.get_device_properties(index).name


def product(index: int) -> str:
    """Returns the GPU's name as it is in a node's `nvidia.com/gpu.product` label."""
    return name(index).replace(" ", "-")


def uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def total_memory_bytes(index: int) -> int:
    return torch.cuda.get_device_properties(index).total_memory


def compute_capability(index: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)


@cache
def widens_products(index: int) -> bool:
    """Whether the GPU can multiply 16-bit matrices into an fp32 result, which takes Ampere or later."""
    return compute_capability(index)[0] >= 8


def default_generator(index: int) -> torch.Generator:
    return torch.cuda.default_generators[index]


def missing_gpu(index: int) -> UserError:
    """Returns the error for a missing GPU. If torch lacks CUDA, it blames the image and not the node."""
    if not torch.backends.cuda.is_built():
        return UserError(
            f"this process needs a GPU, but torch {torch.__version__} was built without CUDA; use a CUDA "
            "build of torch, or set devices.type to cpu",
            BAD_SETUP,
        )
    return UserError(
        f"this process needs GPU {index}, but torch {torch.__version__} sees {count()}; "
        "check the node's driver and device plugin, and leave CUDA_VISIBLE_DEVICES unset",
        NO_GPU,
    )


def require_usable(index: int) -> None:
    """Starts CUDA, and raises if it cannot run on this GPU. NVML also counts GPUs that CUDA cannot use."""
    build = this_build()
    try:
        major, minor = compute_capability(index)
    except RuntimeError:
        if not (problem := driver_problem(build)):
            raise
    else:
        problem = build.kernel_problem(f"{major}.{minor}")
    if problem:
        raise UserError(f"torch {torch.__version__} cannot use GPU {index}: {problem}", BAD_SETUP)


def pin(tensor: torch.Tensor) -> int:
    """Pins a host tensor's own pages for all GPUs. Returns CUDA's error code, which is 0 for success."""
    portable = 1
    return int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, portable))


def unpin(tensor: torch.Tensor, device: torch.device) -> None:
    """Undoes `pin`, once the copies that `device` has queued are done."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())
