"""Pinned host tensors of exactly the size that is asked for.

torch's pinned allocator rounds each size up to a power of two, which could double a pod's memory.
"""

import mmap
import weakref
from collections.abc import Hashable

import torch

from autostage.api.documents.reports import OUT_OF_MEMORY
from autostage.api.errors import UserError
from autostage.runtime.cuda import gpus


class HostTensors:
    """One host tensor for each key. They stay pinned for as long as this object lives."""

    def __init__(self, device: torch.device) -> None:
        """For a CPU `device`, as in the tracer's trial, they are ordinary tensors."""
        self.device = device
        self._tensors: dict[Hashable, torch.Tensor] = {}
        weakref.finalize(self, _unpin_all, self._tensors, device).atexit = False

    def get(self, key: Hashable) -> torch.Tensor | None:
        return self._tensors.get(key)

    def reserve(self, key: Hashable, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns the key's tensor, laid out as `like`. If it has to be made, its values are undefined."""
        form, held = torch.empty_like(like, dtype=dtype, device="meta"), self._tensors.get(key)
        if held is not None and (held.shape, held.dtype) == (form.shape, form.dtype):
            return held
        if held is not None:
            _unpin(self._tensors.pop(key), self.device)
        is_pinned = self.device.type == "cuda" and form.numel()
        self._tensors[key] = _pinned(form) if is_pinned else torch.empty_like(form, device="cpu")
        return self._tensors[key]


def _pinned(form: torch.Tensor) -> torch.Tensor:
    # The mapping is a shared one, since forking a data worker would copy private pages that are pinned.
    try:
        pages = torch.frombuffer(mmap.mmap(-1, form.nbytes, mmap.MAP_SHARED), dtype=form.dtype)
    except OSError as error:
        raise _not_pinned(str(error.strerror)) from None
    if code := gpus.pin(pages):
        raise _not_pinned(f"CUDA error {code}")
    return pages.as_strided(form.shape, form.stride())


def _not_pinned(cause: str) -> UserError:
    return UserError(
        f"host memory for the optimizer's state could not be pinned ({cause}); give the trainer more memory, "
        "or set parallelism.offload to false",
        OUT_OF_MEMORY,
    )


def _unpin(tensor: torch.Tensor, device: torch.device) -> None:
    if device.type == "cuda" and tensor.numel():
        gpus.unpin(tensor, device)


def _unpin_all(tensors: dict[Hashable, torch.Tensor], device: torch.device) -> None:
    for tensor in tensors.values():
        _unpin(tensor, device)
