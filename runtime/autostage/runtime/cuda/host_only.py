"""Runs a GPU job's code on the host, as if its tensors were on a GPU.

The entrypoint, the model's factory, the data set and the trace all run this way, in the trace pod and on a
rank alike. So both see the same model, and no rank puts more than its share of it on its GPU.

Only the job's own code is told of a GPU. A library that saw one would go on to use CUDA itself.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from autostage.runtime.cuda.devices import names_gpu, with_gpus_replaced
from autostage.runtime.user_code.frames import is_installed, is_user_file

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
_TENSOR_FACTS = {
    torch.Tensor.device.__get__: _GPU,
    torch.Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
}
_RESTORE = torch.serialization.default_restore_location
_MEMORY_BYTES = 80 * 2**30
_ANSWERS = {"is_available": True, "device_count": 1, "current_device": 0, "set_device": None}
"""What these `torch.cuda` functions tell the job's code, which is written for a single device."""
_ANSWERS_WITHOUT_A_GPU = {
    "is_bf16_supported": True,
    "get_device_capability": (8, 0),
    "get_device_name": "GPU",
    "get_device_properties": SimpleNamespace(name="GPU", major=8, minor=0, total_memory=_MEMORY_BYTES),
    "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
    **dict.fromkeys(("synchronize", "reset_peak_memory_stats")),
}

_job_package: str | None = None


def serve_gpu_job(entrypoint: str) -> None:
    """Turns `on_host` on for the rest of the process.

    The entrypoint's package counts as the job's own code, even if it is installed.
    """
    global _job_package
    _job_package = entrypoint.partition(":")[0].partition(".")[0]


def on_host() -> AbstractContextManager[Any]:
    """Returns the context for the user's code outside of a pass. It does nothing in a job for CPUs."""
    return nullcontext() if _job_package is None else HostOnlyMode().entered()


class HostOnlyMode(TorchFunctionMode):
    """Keeps tensors on the host: moves to a GPU do nothing, and factories ignore a GPU as their device."""

    def __init__(self, tensors_claim_gpu: bool = True) -> None:
        super().__init__()
        self._tensors_claim_gpu = tensors_claim_gpu
        self.has_claimed_gpu = False

    @contextmanager
    def entered(self) -> Iterator[None]:
        answers = _ANSWERS if torch.cuda.is_available() else _ANSWERS | _ANSWERS_WITHOUT_A_GPU
        with ExitStack() as stack:
            for name, answer in answers.items():
                stack.enter_context(
                    patch.object(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
                )
            stack.enter_context(
                patch.object(torch.serialization, "default_restore_location", _restore_on_host)
            )
            stack.enter_context(patch.object(safetensors.torch, "safe_open", _open_on_host))
            stack.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TENSOR_FACTS and self._tensors_claim_gpu and _is_own_code(sys._getframe(1)):
            if args[0].is_cpu:
                self.has_claimed_gpu = True
                return _TENSOR_FACTS[func]
        elif func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        elif func is not torch.device and names_gpu(func, args, kwargs or {}):
            args, kwargs = with_gpus_replaced(func, args, kwargs or {}, _CPU)
        elif func is torch.Tensor.type and len(args) > 1 and getattr(args[1], "is_cuda", False):
            args = args[0], args[1].dtype
        if kwargs and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **(kwargs or {}))


def _restore_on_host(storage: Any, location: str) -> Any:
    """Makes `torch.load` put GPU tensors on the host."""
    return _RESTORE(storage, "cpu" if location.startswith("cuda") else location)


def _open_on_host(file: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    return safetensors.safe_open(file, framework, "cpu", **options)


def _answering(function: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        # An autocast that found no GPU would switch itself off.
        if _is_own_code(caller) or ".amp" in caller.f_globals.get("__name__", ""):
            return answer
        return function(*args, **kwargs)

    return call


def _is_own_code(frame: FrameType) -> bool:
    file, package = frame.f_code.co_filename, frame.f_globals.get("__name__", "").partition(".")[0]
    return is_user_file(file) and (not is_installed(file) or package == _job_package)
