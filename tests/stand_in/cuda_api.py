"""Supplies the bindings that `torch.cuda` calls, which a CPU-only torch lacks. Its own Python then runs."""

from types import SimpleNamespace

import torch

from tests.stand_in.driver import Driver

_C = torch._C


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return torch.Event("cuda", enable_timing=enable_timing)  # Its `elapsed_time` refuses subclasses.


class CUDAGraph:
    def __init__(self, *_, **__) -> None:
        raise RuntimeError("the stand-in has no CUDA graphs")


def install(driver: Driver) -> None:
    def start() -> None:
        driver.start()
        indices = range(driver.device_count())
        torch.cuda.default_generators = tuple(map(torch.ops.stand_in.default_generator, indices))

    bindings = {
        "init": start,
        "getDeviceCount": driver.device_count,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _set_device,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(torch.cuda.current_device()),
        "getCurrentStream": lambda index: _identity(_C._accelerator_getStream(index)),
        "getCurrentRawStream": lambda index: _C._accelerator_getStream(index).stream_id,
        "getDefaultStream": lambda index: (0, *_identity(_C._accelerator_getStream(index))[1:]),
        "setStream": lambda **identity: _C._accelerator_setStream(Stream(**identity)),
        "memoryStats": _C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        **dict.fromkeys(["emptyCache", "clearCublasWorkspaces", "ipc_collect", "sleep"], lambda *_: None),
        "hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
        "getAllocatorBackend": lambda: "native",
        "getArchFlags": lambda: "sm_90",
        "canDeviceAccessPeer": lambda first, second: first != second,
        "isCurrentStreamCapturing": lambda: False,
        "get_sync_debug_mode": lambda: driver.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(driver, "sync_debug_mode", mode),
    }
    vars(_C).update({f"_cuda_{name}": binding for name, binding in bindings.items()}, _has_cuda=True)
    _C._nccl_version, _C._nccl_version_suffix = lambda: 2 << 32 | 29 << 16 | 7, lambda: b""
    # These were bound, or found missing, when torch was imported.
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(
            cudaMemGetInfo=_C._accelerator_getMemoryInfo,
            cudaHostRegister=driver.register_host,
            cudaHostUnregister=driver.unregister_host,
        ),
        _device_count_nvml=lambda: -1,
        _is_in_bad_fork=driver.is_in_bad_fork,
        _get_device_properties=driver.properties,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo wants two functions.
    )
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    for module in (torch.cuda, torch.cuda.graphs):
        vars(module).update(CUDAGraph=CUDAGraph, graph_pool_handle=CUDAGraph)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = _C._cuda_isCurrentStreamCapturing
    torch.cuda.nvtx._nvtx = SimpleNamespace(
        **dict.fromkeys(["rangePushA", "rangePop", "markA"], lambda *_: 0)
    )
    _C._is_flash_attention_available = lambda: True
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # It would warn of each recurrent layer.
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage


def _identity(stream: torch.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _set_device(index: int) -> None:
    torch.ops.stand_in.open_context(index)
    _C._accelerator_setDeviceIndex(index)


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


def _new_storage(cls, *arguments, **options):
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(cls, *arguments, **options)
    with _C._DisableTorchDispatch():
        return torch.empty(
            arguments[0] if arguments else 0, dtype=torch.uint8, device=device
        ).untyped_storage()


def _resize_storage(storage: torch.UntypedStorage, size_bytes: int) -> torch.UntypedStorage:
    """This is how FSDP frees a block's weights."""
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size_bytes)
    with _C._DisableTorchDispatch():
        torch.ops.stand_in.resize_storage(storage._cdata, size_bytes)
    return storage
