"""The host memory that this process would have, had its large copies from the device been carried out."""

import resource
import weakref

import psutil
import torch


class HostMemory:
    def __init__(self) -> None:
        self._process, self._peak_bytes, self._unwritten_bytes = psutil.Process(), 0, 0
        self._unwritten = weakref.WeakSet[torch.UntypedStorage]()

    @property
    def peak_bytes(self) -> int:
        return max(self._peak_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)

    def note_unwritten(self, tensor: torch.Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._unwritten:
            self._unwritten.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())
        self._peak_bytes = max(self._peak_bytes, self._process.memory_info().rss + self._unwritten_bytes)

    def _change(self, size_bytes: int) -> None:
        self._unwritten_bytes += size_bytes
