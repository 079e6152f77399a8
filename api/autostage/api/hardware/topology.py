"""The devices that one job could have right now, and the links between them."""

from typing import Annotated

from pydantic import Field

from autostage.api.base import Contract, Versioned
from autostage.api.hardware.gpus import NodeGpus
from autostage.api.resources.job import DeviceType

BYTES_PER_GIGABIT = 0.9 * 1e9 / 8
"""The payload in a nominal gigabit. Headers take a tenth."""

Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[float, Field(ge=1e3, le=1e14)]
"""Bytes per second that a real link might have."""


class Speed(Contract):
    """The bandwidth and latency of a link."""

    bytes_per_second: Rate
    latency_seconds: Annotated[float, Field(ge=1e-8, le=100)]


class InnerLinks(Contract):
    """The measured speeds of the links within one kind of node."""

    message: Speed | None = None
    """From one rank of a pod to another."""
    ring: Speed | None = None
    """One step of an all-reduce in a pod."""
    ring_ranks: Annotated[int, Field(ge=2, le=1024)] = 2
    between_pods: Speed | None = None


class Network(Contract):
    """A node's network interfaces. The defaults are those of TCP."""

    profile: str | None = None
    """The network profile that pods need for these figures. It applies if all of a plan's nodes have it."""
    gigabits_per_second: Positive = 10
    """One direction of one interface."""
    interfaces: Annotated[int, Field(ge=1)] = 1
    """Each rank sends through one of them."""
    latency_microseconds: Positive = 200
    reduces_in_switch: bool = False
    """The fabric can add gradients up on their way, and has a slot for this job."""


class Fabric(Contract):
    """The network between nodes, racks and zones."""

    tcp: Network = Network()
    """The network of pods that have no network profile."""
    oversubscription: Annotated[float, Field(ge=1)] = 2
    """Traffic that leaves its rack is this many times slower."""
    uplink_gigabits_per_second: Positive | None = None
    """The bandwidth that a rack's nodes share to other racks, in one direction. It replaces
    `oversubscription`."""
    zone_gigabits_per_second: Positive = 2.5
    """A node's highest bandwidth to another zone."""
    zone_latency_microseconds: Positive = 1000


class DataSheet(Contract):
    """A GPU's nominal figures."""

    memory_gib: Positive
    fp32_teraflops: Positive
    bf16_teraflops: Positive
    """Without sparsity. A GPU that has no bf16 units has its fp32 rate here."""
    memory_gigabytes_per_second: Positive
    pcie_gigabytes_per_second: Positive = 16
    """One direction."""
    nvlink_gigabytes_per_second: Annotated[float, Field(ge=0)] = 0
    """One direction between any two GPUs of a board that always has NVLink. The topology agent's record
    overrides it."""


class Node(Contract):
    """A node that a job may use, with its free devices."""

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
    """The GPU's architecture, such as `hopper`."""
    compute_capability: str | None = None
    """Such as `9.0`, or `9` where only that is labelled. With the family, it gives an estimate for a GPU
    that is not in the catalogue."""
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
    """The network of the profile that selects this node, if the profile's resources are free."""


class AggregationPoint(Contract):
    """A node that has room for one of this job's aggregators. It is reached over TCP."""

    name: str
    zone: str | None = None
    switches: list[str] = []
    slots: Annotated[int, Field(ge=1)] = 1
    """All its slots, free or not. Each is costed at an equal share of the node's network."""


_UNMEASURED = InnerLinks()


class Topology(Versioned):
    """The planner's view of the cluster for one job: usable nodes, free devices and links."""

    device_type: DeviceType
    nodes: list[Node]
    aggregation_points: list[AggregationPoint] = []
    single_node: bool = False
    """All of a plan's devices must be on one node, as with a ReadWriteOnce claim."""
    excluded: dict[str, int] = {}
    """How many nodes were left out for each cause, such as `cordoned`. It explains a wait."""
    fabric: Fabric = Fabric()
    catalogue: dict[str, DataSheet] = {}
    """Data sheets that override the built-in ones. An entry matches if the product has all the words of
    its key."""
    inner_links: dict[str, InnerLinks] = {}
    """By the nodes' GPU product, or "" for nodes without one."""
    notes: list[str] = []
    """Remarks on where these figures come from, which each plan repeats."""

    def inner_links_of(self, node: Node) -> InnerLinks:
        return self.inner_links.get(node.product or "", _UNMEASURED)
