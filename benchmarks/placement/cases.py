"""Each profile on each cluster.

The clusters and the rule for a branched graph were fixed before any result was seen. Changing them makes
the figures incomparable.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autostage.api.documents.graph import Graph
from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node, Topology
from autostage.placement.costs.ops import OpTimes
from benchmarks.placement.bounds import longest_paths
from benchmarks.placement.profiles import REFERENCE, read_profile
from benchmarks.suite.clusters import A100_PCIE_4, DGX_A100, DGX_H100, HDR, NDR

BRANCHED_SHARE = 0.1
"""A graph is branched if this much of its work lies off its critical path, on the reference GPU."""
MICROBATCHES = 8


def _cluster(*nodes: Node) -> Topology:
    return Topology(device_type="gpu", nodes=list(nodes))


CLUSTERS = {
    "uniform-4": _cluster(A100_PCIE_4.node("a100", None)),
    "uniform-8": _cluster(DGX_A100.node("a100", HDR)),
    "mixed-4": _cluster(DGX_H100.node("h100", NDR, free=2), DGX_A100.node("a100", HDR, free=2)),
    "mixed-8": _cluster(DGX_H100.node("h100", NDR, free=4), DGX_A100.node("a100", HDR, free=4)),
}
"""The faster node comes first."""


@dataclass(frozen=True)
class Case:
    """One profile on one cluster."""

    graph_name: str
    cluster_name: str
    graph: Graph
    topology: Topology
    microbatches: int

    @property
    def device_nodes(self) -> list[str]:
        """The node of each device."""
        return [node.name for node in self.topology.nodes for _ in range(node.free_devices)]

    @property
    def is_mixed(self) -> bool:
        return len({node.product for node in self.topology.nodes}) > 1

    @property
    def off_path_share(self) -> float:
        seconds = OpTimes(self.graph, 1).seconds(REFERENCE, 1).sum(axis=1)
        return float(1 - longest_paths(self.graph, seconds).max() / seconds.sum())

    @property
    def is_branched(self) -> bool:
        return self.off_path_share >= BRANCHED_SHARE


def cases(
    folder: Path, graphs: Sequence[str] = (), clusters: Sequence[str] = (), microbatches: int = MICROBATCHES
) -> list[Case]:
    """By default, all the graphs and all the clusters."""
    files = {path.stem: path for path in sorted(folder.glob("*.txt")) if path.stem.upper() != "LICENSE"}
    if not files:
        raise UserError(f"{folder} holds no profiles; give a folder of PipeDream's, each saved as NAME.txt")
    if unknown := set(graphs) - files.keys():
        raise UserError(f"{folder} has no {min(unknown)}.txt; choose from {', '.join(files)}")
    read = {name: read_profile(files[name]) for name in graphs or files}
    return [
        Case(name, cluster, graph, CLUSTERS[cluster], microbatches)
        for name, graph in read.items()
        for cluster in dict.fromkeys(clusters or CLUSTERS)
    ]
