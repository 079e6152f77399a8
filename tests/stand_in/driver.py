"""The machine's GPUs, and the answers to what the C++ half asks and reports."""

import ctypes
import os
import uuid
import warnings
from dataclasses import dataclass

import torch

from tests.stand_in import build, events, guard
from tests.stand_in.launch import GPUS

MEMORY_VARIABLE = "STAND_IN_MEMORY_BYTES"
"""Gives each GPU another size than an H100's."""


@dataclass(frozen=True)
class Properties:
    uuid: uuid.UUID
    total_memory: int
    name: str = "NVIDIA H100 80GB HBM3"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    L2_cache_size: int = 50 * 2**20
    clock_rate: int = 1_980_000
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 227 * 2**10
    shared_memory_per_multiprocessor: int = 228 * 2**10
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = name


class Driver:
    def __init__(self) -> None:
        self.sync_debug_mode = 0
        self._started_in: int | None = None
        self._cards: list[int] = []
        guard.load()
        self._library = ctypes.CDLL(str(build.device_library()))
        # ctypes frees a callback that nothing refers to, and the error's text likewise.
        self._error = ctypes.create_string_buffer(0)
        self._callbacks = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)(self._observe),
            ctypes.CFUNCTYPE(ctypes.c_int)(self.device_count),
        )
        with warnings.catch_warnings(action="ignore"):
            self._library.stand_in_register_device(*self._callbacks)

    def device_count(self) -> int:
        return len(self._cards if self._started_in else _visible_cards())

    def start(self) -> None:
        """As under CUDA, later changes to the environment have no effect."""
        if not self.device_count():
            raise RuntimeError("No CUDA GPUs are available")
        self._cards, self._started_in = _visible_cards(), os.getpid()
        self._memory_bytes = int(os.environ.get(MEMORY_VARIABLE, 81_000 * 2**20))
        self._library.stand_in_initialize(ctypes.c_int64(self._memory_bytes))

    def is_in_bad_fork(self) -> bool:
        return self._started_in not in (None, os.getpid())

    def properties(self, index: int) -> Properties:
        return Properties(_uuid(self._cards[index]), self._memory_bytes)

    def register_host(self, address: int, size_bytes: int, flags: int) -> int:
        return self._library.stand_in_host_register(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes))

    def unregister_host(self, address: int) -> int:
        return self._library.stand_in_host_unregister(ctypes.c_void_p(address))

    def _observe(self, kind: bytes, name: bytes, device: int) -> int | None:
        """Returns the address of an error's text, since an exception cannot pass through ctypes."""
        try:
            self._check(kind.decode(), name.decode(), device)
            events.record(kind.decode(), name.decode(), device)
        except Exception as error:
            self._error = ctypes.create_string_buffer(str(error).encode())
            return ctypes.addressof(self._error)
        return None

    def _check(self, kind: str, name: str, device: int) -> None:
        if kind == "context":
            torch.cuda.init()
            if device >= self.device_count():
                raise RuntimeError("CUDA error: invalid device ordinal")
        if kind == "sync" and name not in ("synchronize", "Event.synchronize"):
            if self.sync_debug_mode == 2:
                raise RuntimeError("called a synchronizing CUDA operation")
            if self.sync_debug_mode == 1:
                warnings.warn("called a synchronizing CUDA operation", stacklevel=3)


def _uuid(card: int) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, f"stand-in {card}")


def _visible_cards() -> list[int]:
    """The list ends before the first entry that names no card."""
    cards = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS)))).split(","):
        if entry.startswith("GPU-"):
            named = [card for card in range(GPUS) if f"GPU-{_uuid(card)}".startswith(entry)]
        else:
            named = [card for card in range(GPUS) if str(card) == entry.strip()]
        if len(named) != 1:
            break
        cards += named
    return cards
