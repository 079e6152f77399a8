"""What one GPU of a node is, from its labels and the topology agent's record."""

from collections.abc import Mapping
from typing import NamedTuple

from autostage.api.hardware.gpus import NodeGpus
from autostage.api.hardware.topology import Node
from autostage.operator.core.objects import Object, dig
from autostage.operator.core.requests import GPU, UNIT, free_on, is_accelerator
from autostage.operator.nodes.hardware.records import record_of

_GKE = "cloud.google.com/gke"
# GKE and EKS do not run GPU Feature Discovery unless someone installs it.
_CLOUD_PRODUCT_LABELS = [
    f"{_GKE}-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
]


class GpuFacts(NamedTuple):
    """The product, memory and sharing of the devices that a node offers under one resource name."""

    product: str | None = None
    memory_bytes: int | None = None
    """The memory of one device. A shared GPU's memory is divided among its shares."""
    shared_by: int = 1
    record: NodeGpus | None = None


def gpus_of(node: Object, resource: str = GPU) -> GpuFacts:
    labels = dig(node, "metadata", "labels") or {}
    if resource not in (GPU, f"{GPU}.shared"):
        return _of_other_resource(labels, resource)
    product = labels.get(f"{GPU}.product") or _cloud_product(labels)
    memory_bytes = _number(labels, f"{GPU}.memory") * 2**20
    shared_by = _number(labels, f"{GPU}.replicas") or _number(labels, f"{_GKE}-max-shared-clients-per-gpu")
    record = record_of(node)
    by_labels = GpuFacts(product, memory_bytes // max(1, shared_by) or None, max(1, shared_by))
    # A record is about whole GPUs, which says nothing of MIG slices. One that lacks GPUs is out of date.
    if record is None or _names_slice(product) or _count(record) < _number(labels, f"{GPU}.count"):
        return by_labels
    whole = [index for index, card in enumerate(record.gpus) if not card.mig]
    if not whole:  # No label gives the slices' size. The planner sees the flag, and takes the smallest.
        return by_labels._replace(record=record)
    # Without the label, more devices than GPUs still show that they are shared.
    shared_by = shared_by or max(1, -(-free_on(node, {}).get(resource, 0) // (UNIT * _count(record))))
    if len(whole) < len(record.gpus):
        record = record.only(whole)  # Beside whole GPUs, slices are offered under other resource names.
    # A pod may get any of a node's GPUs, so the smallest stands for them all.
    smallest = min(record.gpus, key=lambda card: card.memory_bytes or 0)
    if not labels.get(f"{GPU}.product") or len({card.product for card in record.gpus}) > 1:
        product = smallest.product or product
    memory_bytes = min(filter(None, (memory_bytes, smallest.memory_bytes)), default=0)
    return GpuFacts(product, memory_bytes // shared_by or None, shared_by, record)


def main_resource(node: Object) -> str:
    """Returns nvidia.com/gpu if the node has any, and otherwise the accelerator that it has most of."""
    offered = {name: amount for name, amount in free_on(node, {}).items() if amount and is_accelerator(name)}
    return GPU if GPU in offered or not offered else max(offered, key=offered.__getitem__)


def _of_other_resource(labels: Mapping[str, str], resource: str) -> GpuFacts:
    """A slice under MIG's mixed strategy, or another maker's GPU."""
    product = labels.get(f"{resource}.product") or labels.get(f"{resource}.product-name")
    if not product and (size := resource.partition("/mig-")[2]):
        product = f"{labels.get(f'{GPU}.product', 'GPU')}-MIG-{size}"
    mib = _number(labels, f"{resource}.memory") or 1024 * _number(labels, f"{resource}.vram", unit="G")
    return GpuFacts(product, mib * 2**20 or None)


def labelled_capability(labels: Mapping[str, str]) -> str | None:
    major, minor = (labels.get(f"{GPU}.compute.{part}") for part in ("major", "minor"))
    return f"{major}.{minor}" if major and minor else major or None


def is_divided(node: Node) -> bool:
    """Whether its devices are MIG slices or shares, so that two of them may be of one GPU."""
    all_sliced = node.gpus is not None and all(card.mig for card in node.gpus.gpus)
    return node.shared_by > 1 or all_sliced or _names_slice(node.product)


def _names_slice(product: str | None) -> bool:
    return "-MIG-" in (product or "").upper()


def _cloud_product(labels: Mapping[str, str]) -> str | None:
    name = next(filter(None, map(labels.get, _CLOUD_PRODUCT_LABELS)), None)
    slices = labels.get(f"{_GKE}-gpu-partition-size")
    return f"{name or 'GPU'}-MIG-{slices}" if slices else name


def _count(record: NodeGpus) -> int:
    return len(record.gpus) + record.unreadable_gpus


def _number(labels: Mapping[str, str], key: str, unit: str = "") -> int:
    text = labels.get(key, "").removesuffix(unit)
    return int(text) if text.isdecimal() and len(text) < 10 else 0
