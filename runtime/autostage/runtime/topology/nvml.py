"""Asks the NVIDIA driver for the GPUs that this process may see, in NVML's order, which is PCI order."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import pynvml

from autostage.api.errors import UserError
from autostage.api.hardware.gpus import MAX_GPUS, Gpu, NodeGpus, cpu_list

_ANCESTORS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
}
_LANE_BYTES_PER_SECOND = {1: 0.25e9, 2: 0.5e9, 3: 1e9, 4: 2e9, 5: 4e9, 6: 8e9}
"""By PCIe generation."""
_MASK_WORDS = 64
_NVLINK_GET_SPEED = 164
"""Newer drivers answer this field in place of the common speed. Older bindings have no name for it."""

_Address = tuple[int, int, int]


class _Card(NamedTuple):
    handle: Any
    gpu: Gpu
    address: _Address | None
    direct_links: Counter[_Address]
    switch_links: int


def read_gpus() -> NodeGpus:
    """Reads the GPUs and their links. Unsupported fields stay empty, and unresponsive GPUs are left out."""
    try:
        pynvml.nvmlInit()
        try:
            return _read()
        finally:  # An open NVML keeps the driver from being unloaded for an upgrade.
            _query(pynvml.nvmlShutdown)
    except pynvml.NVMLError as error:
        raise UserError(
            f"the NVIDIA driver does not answer ({error}); check that `nvidia-smi` works here, "
            "or give saved `nvidia-smi topo -m` output with --from-file",
            "NoGPU",
        ) from None


def _read() -> NodeGpus:
    count = pynvml.nvmlDeviceGetCount()
    cards = []
    for index in range(min(count, MAX_GPUS)):
        with suppress(pynvml.NVMLError):  # It fell off the bus, or this container may not open it.
            cards.append(_card(pynvml.nvmlDeviceGetHandleByIndex(index)))
    if not cards:
        found = f"counts {count} GPUs, and none answers" if count else "shows no GPU to this process"
        raise UserError(f"the NVIDIA driver {found}; see what `nvidia-smi` says", "NoGPU")
    links = [["X"] * len(cards) for _ in cards]
    for i, card in enumerate(cards):
        for j, other in enumerate(cards[:i]):
            links[i][j] = links[j][i] = _link_class(card, other)
    linked = [card for card in cards if card.direct_links or card.switch_links]
    cuda = _query(pynvml.nvmlSystemGetCudaDriverVersion)
    return NodeGpus(
        gpus=[card.gpu for card in cards],
        links=links,
        nvlink_bytes_per_second=_slowest(_nvlink_rate(card.handle) for card in linked),
        pcie_bytes_per_second=_slowest(_pcie_rate(card.handle) for card in cards),
        nvswitch=any(card.switch_links for card in cards),
        unreadable_gpus=count - len(cards),
        driver_version=_query(pynvml.nvmlSystemGetDriverVersion) or None,
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )


def _query(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls NVML, and returns None for whatever this GPU, driver or container does not offer."""
    try:
        return function(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # Some WSL drivers return names that are not text.
        return None


def _card(handle: Any) -> _Card:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    try:
        memory_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError as error:  # Refused under MIG, and where memory is the host's.
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        memory_bytes = None
    cores = _bits(_query(pynvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS))
    numa_nodes = _bits(
        _query(pynvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE)
    )
    mig_modes = _query(pynvml.nvmlDeviceGetMigMode, handle)
    capability = _query(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    gpu = Gpu(
        product=_query(pynvml.nvmlDeviceGetName, handle) or None,
        uuid=uuid,
        memory_bytes=memory_bytes or None,
        cpu_affinity=_ranges(cores),
        numa_node=numa_nodes[0] if len(numa_nodes) == 1 else None,
        compute_capability=capability and ".".join(map(str, capability)),
        mig=bool(mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE),
    )
    return _Card(handle, gpu, _address(_query(pynvml.nvmlDeviceGetPciInfo, handle)), *_nvlinks(handle))


def _nvlinks(handle: Any) -> tuple[Counter[_Address], int]:
    """How many active links lead to each PCI address, and how many to switches."""
    direct, switched = Counter[_Address](), 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _query(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _query(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            switched += 1
        elif remote := _address(_query(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)):
            direct[remote] += 1
    return direct, switched or _field(handle, pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT)


def _link_class(one: _Card, other: _Card) -> str:
    count = min(one.switch_links, other.switch_links)
    if one.address and other.address:
        count += min(one.direct_links[other.address], other.direct_links[one.address])
    if count:
        return f"NV{min(count, 99)}"
    return _ANCESTORS.get(_query(pynvml.nvmlDeviceGetTopologyCommonAncestor, one.handle, other.handle), "SYS")


def _address(pci: Any) -> _Address | None:
    return None if pci is None else (pci.domain, pci.bus, pci.device)


def _field(handle: Any, field: int) -> int:
    values = _query(pynvml.nvmlDeviceGetFieldValues, handle, [field])
    return values[0].value.uiVal if values and values[0].nvmlReturn == pynvml.NVML_SUCCESS else 0


def _nvlink_rate(handle: Any) -> float:
    fields = pynvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON, _NVLINK_GET_SPEED
    megabytes = (_field(handle, field) for field in fields)
    return next((rate * 1e6 for rate in megabytes if 0 < rate < 1e7), 0)


def _pcie_rate(handle: Any) -> float:
    """Returns the highest rate that card and slot allow, not the current one, which drops when idle."""
    lane = _LANE_BYTES_PER_SECOND.get(_query(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle), 0)
    return lane * min(_query(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle) or 0, 32)


def _slowest(rates: Iterable[float]) -> float | None:
    return min(filter(None, rates), default=None)


def _bits(mask: Iterable[int] | None) -> list[int]:
    return [64 * index + bit for index, word in enumerate(mask or ()) for bit in range(64) if word >> bit & 1]


def _ranges(numbers: list[int]) -> str | None:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda item: item[1] - item[0])]
    return cpu_list(",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs))
