"""Errors as torch, CUDA and NCCL word them, and an entrypoint whose ranks meet them."""

import ctypes
import os
import resource
import time

import torch.distributed as dist

from tests.runtime.jobs import language_models
from tests.runtime.jobs.faults import _at_step

_CODES = {
    "ncclUnhandledCudaError": ("unhandled cuda error", "Call to CUDA function failed."),
    "ncclSystemError": (
        "unhandled system error",
        "System call (e.g. socket, malloc) or external library call failed or device error. ",
    ),
    "ncclInternalError": ("internal error", "Internal check failed."),
    "ncclInvalidUsage": ("invalid usage", "This usually reflects invalid usage of NCCL library."),
    "ncclRemoteError": (
        "remote process exited or there was a network error",
        "A call failed possibly due to a network error or a remote process exiting prematurely.",
    ),
}


def nccl(code, last_error):
    name, meaning = _CODES[code]
    return (
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, {name} (run with "
        f"NCCL_DEBUG=INFO for details), NCCL version 2.29.7\n{code}: {meaning}\nLast error:\n{last_error}"
    )


def cuda(words):
    return (
        f"CUDA error: {words}\nCUDA kernel errors might be asynchronously reported at some other API call, "
        "so the stacktrace below might be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )


def _abort(text):
    """As torch's watchdog thread does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    report = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 1 Rank 0] "
        f"Process group watchdog thread terminated with exception: {text}\n"
        "Exception raised from run at ProcessGroupNCCL.cpp:2099 (most recent call first):\nframe #0: c10\n"
    )
    os.write(2, report.encode())
    ctypes.CDLL(None).abort()


def failing(acts):
    """`acts` gives each rank that fails as (rank, how, text, seconds to wait first)."""

    def act(how, text, seconds):
        time.sleep(seconds)
        if how == "abort":
            _abort(text)
        if how == "warn":
            os.write(1, f"node:7:7 [0] include/alloc.h:300 NCCL WARN {text}\n".encode())
            raise RuntimeError("NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)")
        raise (RuntimeError if how == "raise" else dist.DistBackendError)(text)

    training = language_models.language_model()
    for rank, *arguments in acts:
        training = _at_step(training, 2, rank, lambda _, arguments=arguments: act(*arguments))
    return training
