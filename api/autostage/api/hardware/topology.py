"""The devices that one job could have right now, and the links between them."""

from typing import Annotated

from pydantic import Field

from autostage.api.base import Contract, Versioned
from autostage.api.hardware.gpus import NodeGpus
from autostage.api.resources.job import DeviceType

BYTES_PER_GIGABIT = 0.9 * 1e9 / 8
"""Headers take the rest."""

Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(ge=1e3, le=1e14)]
"""Bytes per second that a real link might have."""


class Speed(Contract):
    bytes_per_second: Rate
    latency_seconds: Annotated[float, Field(ge=1e-8, le=100)]


class InnerLinks(Contract):
    """What was measured inside one kind of node."""

    message: Speed | None = None
    """From one rank of a pod to another."""
    ring: Speed | None = None
    """One step of an all-reduce in a pod."""
    ring_ranks: Annotated[int, Field(ge=2, le=1024)] = 2
    between_pods: Speed | None = None


class Network(Contract):
    """A node's way to other nodes. The defaults are those of TCP."""

    profile: str | None = None
    """The network profile that pods need for these figures. It applies if all of a plan's nodes have it."""
    gigabits_per_second: Positive = 10
    """One direction of one interface."""
    interfaces: Annotated[int, Field(ge=1)] = 1
    """A rank sends through one of them."""
    latency_microseconds: Positive = 200
    reduces_in_switch: bool = False
    """The fabric can add gradients up on their way, and has a slot for this job."""


class Fabric(Contract):
    """What lies between the nodes."""

    tcp: Network = Network()
    """Where no profile applies."""
    oversubscription: Annotated[float, Field(ge=1)] = 2
    """Traffic that leaves its rack is this many times slower."""
    uplink_gigabits_per_second: Positive | None = None
    """What a rack's nodes get to other racks together, in one direction. It replaces `oversubscription`."""
    zone_gigabits_per_second: Positive = 2.5
    """The most that a node gets to another zone."""
    zone_latency_microseconds: Positive = 1000


class DataSheet(Contract):
    """A GPU's nominal figures."""

    memory_gib: Positive
    fp32_teraflops: Positive
    bf16_teraflops: Positive
    """Dense. A GPU without bf16 units has its fp32 rate here."""
    memory_gigabytes_per_second: Positive
    pcie_gigabytes_per_second: Positive = 16
    """One direction."""
    nvlink_gigabytes_per_second: Annotated[float, Field(ge=0)] = 0
    """One direction between any two GPUs of a board that always has NVLink. The agent's record wins."""


class Node(Contract):
    name: str
    free_devices: int = Field(ge=0)
    """Devices that this job could take here, once its CPU and memory requests are counted too."""
    device_memory_bytes: int | None = None
    """Memory of one device. None for a GPU whose size is not published, and for a CPU device with
    no memory request, which may use whatever part of `free_memory_bytes` it needs."""
    free_memory_bytes: int = Field(ge=0)
    """Host memory that nothing has requested."""
    product: str | None = None
    """The GPU's model, as GPU Feature Discovery spells it."""
    family: str | None = None
    """Of the GPU, such as `hopper`."""
    compute_capability: str | None = None
    """Such as `9.0`, or `9` where only that is labelled. With the family, it places an unknown GPU."""
    cores_per_device: float = 1.0
    free_pods: int | None = None
    """How many more pods of this job the node can take, where that is a limit."""
    pod_memory_bytes: int = 0
    """Host memory that each pod needs beside its ranks, for sidecars."""
    gpus: NodeGpus | None = None
    """All of its GPUs, free or not. None without the topology agent."""
    shared_by: Annotated[int, Field(ge=1)] = 1
    """How many devices time-slicing or MPS makes of each GPU."""
    zone: str | None = None
    switches: list[str] = []
    """The network domains that it is in, from the widest to its rack."""
    network: Network | None = None
    """From the profile that matches it, if its resources are free."""


class AggregationPoint(Contract):
    """A node that has room for one of this job's aggregators. It is reached over TCP."""

    name: str
    zone: str | None = None
    switches: list[str] = []
    slots: Annotated[int, Field(ge=1)] = 1
    """Free or not. Each is costed at an even part of the node's network, whatever the others hold."""


_UNMEASURED = InnerLinks()


class Topology(Versioned):
    device_type: DeviceType
    nodes: list[Node]
    aggregation_points: list[AggregationPoint] = []
    single_node: bool = False
    """All of a plan's devices must be on one node, as with a ReadWriteOnce claim."""
    excluded: dict[str, int] = {}
    """How many nodes were left out for each cause, such as `cordoned`. It explains a wait."""
    fabric: Fabric = Fabric()
    catalogue: dict[str, DataSheet] = {}
    """Goes before the built-in catalogue. An entry matches if all the words of its key are in the product."""
    inner_links: dict[str, InnerLinks] = {}
    """By the nodes' product, or "" for those without."""
    notes: list[str] = []
    """For each plan, on where these figures are from."""

    def inner_links_of(self, node: Node) -> InnerLinks:
        return self.inner_links.get(node.product or "", _UNMEASURED)
