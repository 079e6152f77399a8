"""The suite's clusters, as the operator would see them with the topology agent and network profiles.

They were fixed before any result was seen. Changing one makes the figures incomparable.
"""

from collections.abc import Callable
from typing import NamedTuple

from autostage.api.hardware.gpus import Gpu, NodeGpus
from autostage.api.hardware.topology import Fabric, Network, Node, Topology

MIB, GIB = 2**20, 2**30


class Server(NamedTuple):
    """A model of server: its GPUs, its memory and the links inside it."""

    product: str
    gpus: int
    gpu_memory_mib: int
    host_memory_gib: int
    link: Callable[[int, int], str]
    pcie_bytes_per_second: float

    def node(self, name: str, network: Network | None, free: int | None = None, rack: str = "rack-1") -> Node:
        """Other jobs hold host memory in proportion to their GPUs."""
        free = self.gpus if free is None else free
        indices = range(self.gpus)
        record = NodeGpus(
            gpus=[
                Gpu(
                    product=self.product.replace("-", " "),
                    memory_bytes=self.gpu_memory_mib * MIB,
                    numa_node=0 if self.link(0, self.gpus - 1) == "PHB" else 2 * index // self.gpus,
                )
                for index in indices
            ],
            links=[["X" if i == j else self.link(i, j) for j in indices] for i in indices],
            nvlink_bytes_per_second=25e9 if self.link(0, 1).startswith("NV") else None,
            pcie_bytes_per_second=self.pcie_bytes_per_second,
        )
        return Node(
            name=name,
            free_devices=free,
            device_memory_bytes=self.gpu_memory_mib * MIB,
            free_memory_bytes=self.host_memory_gib * GIB * free // self.gpus,
            product=self.product,
            gpus=record,
            zone="zone-a",
            switches=["spine", rack],
            network=network,
        )


def _nvswitch(links: int) -> Callable[[int, int], str]:
    return lambda i, j: f"NV{links}"


def _two_sockets(gpus: int, within: str) -> Callable[[int, int], str]:
    return lambda i, j: within if 2 * i // gpus == 2 * j // gpus else "SYS"


def _one_socket(i: int, j: int) -> str:
    return "PHB"


_GEN4, _GEN5 = 31.5e9, 63e9
DGX_H100 = Server("NVIDIA-H100-80GB-HBM3", 8, 81559, 2000, _nvswitch(18), _GEN5)
DGX_A100 = Server("NVIDIA-A100-SXM4-80GB", 8, 81920, 2000, _nvswitch(12), _GEN4)
HGX_A100_40GB = Server("NVIDIA-A100-SXM4-40GB", 8, 40960, 1100, _nvswitch(12), _GEN4)
L40S_8 = Server("NVIDIA-L40S", 8, 46068, 1000, _two_sockets(8, "PXB"), _GEN4)
L40S_4 = Server("NVIDIA-L40S", 4, 46068, 370, _two_sockets(4, "NODE"), _GEN4)
A10G_4 = Server("NVIDIA-A10G", 4, 23028, 185, _one_socket, _GEN4)
A100_PCIE_4 = Server("NVIDIA-A100-80GB-PCIe", 4, 81920, 500, _two_sockets(4, "NODE"), _GEN4)
A6000_4 = Server("NVIDIA-RTX-A6000", 4, 49140, 500, _two_sockets(4, "NODE"), _GEN4)
RTX_4090_4 = Server("NVIDIA-GeForce-RTX-4090", 4, 24564, 250, _one_socket, _GEN4)
RTX_3090_4 = Server("NVIDIA-GeForce-RTX-3090", 4, 24576, 250, _one_socket, _GEN4)

NDR = Network(profile="infiniband", gigabits_per_second=400, interfaces=8, latency_microseconds=5)
HDR = Network(profile="infiniband", gigabits_per_second=200, interfaces=8, latency_microseconds=5)
ROCE_100 = Network(profile="roce", gigabits_per_second=100, interfaces=2, latency_microseconds=10)
ROCE_200 = Network(profile="roce", gigabits_per_second=200, interfaces=4, latency_microseconds=10)
ETHERNET_25 = Network(gigabits_per_second=25, latency_microseconds=100)


class Cluster(NamedTuple):
    """A topology, and the kind under which the report sums it up."""

    kind: str
    topology: Topology


def _cluster(kind: str, nodes: list[Node], oversubscription: float = 1) -> Cluster:
    fabric = Fabric(tcp=ETHERNET_25, oversubscription=oversubscription)
    return Cluster(kind, Topology(device_type="gpu", nodes=nodes, fabric=fabric))


def _nodes(
    prefix: str, server: Server, network: Network | None, free: list[int], rack: str = "rack-1"
) -> list[Node]:
    return [server.node(f"{prefix}-{index}", network, count, rack) for index, count in enumerate(free)]


CLUSTERS = {
    "nvswitch": _cluster("NVSwitch", _nodes("h100", DGX_H100, NDR, [8, 8])),
    "pcie": _cluster("PCIe-only", _nodes("l40s", L40S_8, ROCE_100, [8, 8])),
    "two-racks": _cluster(
        "two-rack",
        _nodes("left", DGX_A100, ROCE_100, [8, 8]) + _nodes("right", DGX_A100, ROCE_100, [8, 8], "rack-2"),
        oversubscription=4,
    ),
    "mixed-generations": _cluster(
        "mixed", _nodes("h100", DGX_H100, NDR, [8]) + _nodes("a100", DGX_A100, HDR, [8, 8])
    ),
    "mixed-cloud": _cluster(
        "mixed",
        _nodes("a100", HGX_A100_40GB, None, [8])
        + _nodes("l40s", L40S_4, None, [4, 4])
        + _nodes("a10g", A10G_4, None, [4, 4]),
    ),
    "mixed-lab": _cluster(
        "mixed",
        _nodes("a100", A100_PCIE_4, None, [4])
        + _nodes("a6000", A6000_4, None, [4])
        + _nodes("rtx4090", RTX_4090_4, None, [4])
        + _nodes("rtx3090", RTX_3090_4, None, [4]),
    ),
    "fragmented-dgx": _cluster("fragmented", _nodes("a100", DGX_A100, HDR, [3, 7, 1, 5, 2, 3])),
    "fragmented-racks": _cluster(
        "fragmented",
        _nodes("left", DGX_H100, ROCE_200, [3, 6, 1])
        + _nodes("right", DGX_H100, ROCE_200, [5, 1, 4, 3], "rack-2"),
        oversubscription=2,
    ),
    "fragmented-pcie": _cluster("fragmented", _nodes("l40s", L40S_4, None, [3, 1, 2, 3, 1, 4, 1])),
}
