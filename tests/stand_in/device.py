"""Turns the torch of this process into one with eight GPUs."""

import warnings
from functools import cache

import torch

from tests.stand_in import attention, collectives, cuda_api, cuda_only_ops, events
from tests.stand_in.driver import Driver


@cache
def install() -> list[torch.library.Library]:
    """Call it before anything else has asked torch about CUDA. The kernels last as long as the result."""
    cuda_api.install(Driver())
    aten, c10d = (torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d"))
    with warnings.catch_warnings(action="ignore"):  # about each kernel that is replaced
        for name, kernel in (cuda_only_ops.KERNELS | attention.KERNELS).items():
            aten.impl(name, kernel, "CUDA", allow_override=True)
        collectives.install(c10d)
    # torch calls it after every step. A global hook would be taken for one of the job's.
    torch.optim.Optimizer._optimizer_step_code = lambda _: events.after_optimizer_step()
    return [aten, c10d]
