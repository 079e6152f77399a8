"""Finds a node's `Device` from its labels, the topology agent's record and `gpu_catalogue`."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from autostage.api.hardware.gpus import Gpu
from autostage.api.hardware.topology import DataSheet, Node, Topology
from autostage.api.resources.job import Precision
from autostage.placement.hardware.cpu import cpu_device
from autostage.placement.hardware.device import Device, slowest
from autostage.placement.hardware.gpu_catalogue import sheet_of
from autostage.placement.hardware.unknown_gpus import estimate

GIB = 2**30
EFFICIENCY = 0.7
"""The fraction of a data sheet's rate that training reaches."""

_GPU_OP_SECONDS = 8e-6
_ADAMW_TRAFFIC = 7
"""Bytes that the fused update reads and writes for each byte of parameters."""
_MOST_UNUSED_GPU_NOTES = 3
_MIG_SLICES = 7
_MIG_USABLE = 0.95
_MIG = re.compile(r"\bMIG\b\W*(?:(?:([1-7])C\.)?([1-7])G\.([1-9]\d{0,3})GB)?", re.IGNORECASE)
_SWITCHED_GIGABYTES_PER_SECOND = 100
"""Boards with more NVLink than this join all their GPUs alike, so the agent's record has little to add."""


class GpuKind(NamedTuple):
    """A kind of GPU that a pod may get on a node, and how much of it one device is."""

    product: str
    """Empty if nothing names it."""
    sheet: DataSheet
    costed_as: str | None
    """For one that is not in the catalogue, the entry that it is estimated from."""
    memory_bytes: int
    mig_slices: int | None
    shared_by: int

    @property
    def share(self) -> float:
        return (self.mig_slices or _MIG_SLICES) / _MIG_SLICES / self.shared_by

    @property
    def whole(self) -> bool:
        return self.mig_slices is None and self.shared_by == 1


class _Label(NamedTuple):
    """The parts of a node's `nvidia.com/gpu.product` label."""

    model: str
    mig_slices: int | None
    mig_bytes: int | None
    shared: bool


@lru_cache(maxsize=1024)
def _read_label(product: str) -> _Label:
    shared = product.upper().endswith("-SHARED")
    if not (mig := _MIG.search(product)):
        return _Label(product, None, None, shared)
    mig_bytes = int(int(mig[3]) * _MIG_USABLE * GIB) if mig[3] else None
    return _Label(product[: mig.start()], int(mig[1] or mig[2] or 1), mig_bytes, shared)


def _offered(node: Node) -> list[Gpu]:
    """Returns the GPUs offered as `nvidia.com/gpu`: MIG slices only on a node without whole GPUs."""
    gpus = node.gpus.gpus if node.gpus else []
    return [gpu for gpu in gpus if not gpu.mig] or gpus


def gpu_kinds_of(node: Node, topology: Topology) -> list[GpuKind]:
    overrides = topology.catalogue
    label, gpus = _read_label(node.product or ""), _offered(node)
    # The label names only one GPU. The agent's record is used for mixed cards, and for an unknown label.
    names = {gpu.product for gpu in gpus if gpu.product}
    uses_record = names and not label.mig_slices and (len(names) > 1 or not sheet_of(label.model, overrides))
    products = sorted(name.replace(" ", "-") for name in names) if uses_record else [node.product or ""]
    mig_slices = label.mig_slices or (1 if gpus and gpus[0].mig else None)
    shared_by = max(node.shared_by, 2 if label.shared else 1)
    recorded = min((gpu.memory_bytes for gpu in gpus if gpu.memory_bytes), default=None)
    cards = []
    for product in products:
        sheet, costed_as = sheet_of(_read_label(product).model, overrides), None
        if sheet is None:
            own = next((gpu for gpu in gpus if (gpu.product or "").replace(" ", "-") == product), None)
            capability = (own or (gpus[0] if gpus else Gpu())).compute_capability or node.compute_capability
            labelled = None if mig_slices else (node.device_memory_bytes or 0) * node.shared_by
            costed_as, sheet = estimate(product, node.family, capability, recorded or labelled or None)
        card_bytes = recorded or int(sheet.memory_gib * GIB)
        if mig_slices:  # Memory is cut into eighths.
            card_bytes = label.mig_bytes or int(card_bytes * mig_slices / 8 * _MIG_USABLE)
        memory_bytes = card_bytes // shared_by
        if published := node.device_memory_bytes:
            memory_bytes = min(published, memory_bytes) if recorded and not label.mig_slices else published
        cards.append(GpuKind(product, sheet, costed_as, memory_bytes, mig_slices, shared_by))
    return cards


def device_of(node: Node, topology: Topology, precision: Precision) -> Device:
    if topology.device_type == "cpu":
        return cpu_device(node, topology.inner_links_of(node))
    return slowest({_device(card, precision) for card in gpu_kinds_of(node, topology)})


def _device(card: GpuKind, precision: Precision) -> Device:
    teraflops = card.sheet.bf16_teraflops if precision == "bf16" else card.sheet.fp32_teraflops
    fraction = EFFICIENCY * card.share
    bytes_per_second = card.sheet.memory_gigabytes_per_second * 1e9 * fraction
    return Device(
        flops_per_second=teraflops * 1e12 * fraction,
        bytes_per_second=bytes_per_second,
        op_seconds=_GPU_OP_SECONDS,
        update_seconds_per_byte=_ADAMW_TRAFFIC / bytes_per_second,
        memory_bytes=card.memory_bytes,
        is_cpu=False,
        name=card.product or "GPU",
        fp32_flops_per_second=card.sheet.fp32_teraflops * 1e12 * fraction,
    )


def peak_flops_per_second(device: Device) -> float:
    """A CPU has no data sheet here, so its peak is the rate of its matrix products."""
    return device.flops_per_second / (1 if device.is_cpu else EFFICIENCY)


def _not_known(card: GpuKind) -> str:
    lack = "is not in the catalogue" if card.product else "has no product label"
    return f"{lack}, so it is costed as {card.costed_as}"


def unused_gpu_notes(topology: Topology, taken: Collection[str]) -> list[str]:
    """Returns notes on the unknown GPUs that a plan leaves unused, since a wrong estimate may be the cause.

    `taken` names the plan's nodes.
    """
    unknown: dict[str, GpuKind] = {}
    used = set()
    for node in topology.nodes if topology.device_type == "gpu" else ():
        for card in gpu_kinds_of(node, topology):
            if node.name in taken:
                used.add(card.product)
            elif card.costed_as and node.free_devices:
                unknown.setdefault(card.product, card)
    return [
        f"{f'GPU {product}' if product else 'A GPU'} was passed over. It {_not_known(card)}; "
        "the chart's catalogue can give its figures."
        for product, card in sorted(unknown.items())
        if product not in used
    ][:_MOST_UNUSED_GPU_NOTES]


def guesses_note(node: Node, topology: Topology, ranks: int | None = None) -> str | None:
    """Returns a note on what was guessed about this node's GPUs. Nodes that are alike get the same words.

    `ranks` is the most that one pod has here, by default all that are free. One rank uses no link.
    """
    if topology.device_type == "cpu":
        return None
    cards = gpu_kinds_of(node, topology)
    card = min(cards, key=lambda card: (card.costed_as is None, card.memory_bytes))
    name = f"GPU {card.product}" if card.product else "A GPU"
    guesses = []
    if card.costed_as:
        guesses.append(_not_known(card))
    if card.mig_slices:
        guesses.append(f"is a MIG slice, costed as {card.mig_slices}/{_MIG_SLICES} of the whole")
    if card.shared_by > 1:
        guesses.append(
            f"is shared, so it is costed as 1/{card.shared_by}, and other pods may still take time and "
            "memory that the plan counts on"
        )
    sentences = []
    if guesses:
        sized = node.device_memory_bytes or (card.whole and any(g.memory_bytes for g in _offered(node)))
        assumed = "" if sized else f"; its memory is taken as {card.memory_bytes / GIB:.0f} GiB"
        sentences.append(f"{name} {', and '.join(guesses)}{assumed}.")
    if not card.whole and node.free_devices > 1:
        sentences.append("The attempt fails if two of its ranks get the same GPU.")
    if len(cards) > 1:
        products = " and ".join(card.product for card in cards)
        sentences.append(f"A node mixes {products}; a pod cannot choose, so each counts as the worst.")
    uses_links = card.whole and (node.free_devices if ranks is None else ranks) > 1
    nvlink = card.sheet.nvlink_gigabytes_per_second
    if node.gpus is None and uses_links and nvlink < _SWITCHED_GIGABYTES_PER_SECOND:
        guess = f"NVLink at {nvlink:g} GB/s" if nvlink else "PCIe between sockets"
        sentences.append(
            f"No topology agent has reported the links between {card.product or 'the'} GPUs, "
            f"so they are costed as {guess}."
        )
    return " ".join(sentences) or None
