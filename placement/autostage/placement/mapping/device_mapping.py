"""`DeviceMapping`: the nodes and pods that hold each stage's ranks, and the routes between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autostage.api.dims import ParallelDims
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import Precision
from autostage.placement.config.degrees import group_size
from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.costs.stage_hardware import GroupLinks
from autostage.placement.gradients.choice import ExchangeChoice, ExchangeChooser
from autostage.placement.hardware.device import Device, slowest
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.network import CostedMachine, NodeRanks, Pattern, Route, Routing, StageRanks
from autostage.placement.hardware.node_devices import device_of

StageMachines = tuple[tuple[tuple[CostedMachine, int], ...], ...]
"""For each stage, its nodes with the number of its ranks on each."""


class Cluster:
    """The nodes that could take a pod, most free devices first, and the routes between them."""

    def __init__(self, topology: Topology, precision: Precision) -> None:
        self.topology = topology
        self.machines = [
            CostedMachine(node, device_of(node, topology, precision))
            for node in sorted(topology.nodes, key=lambda n: (-n.free_devices, -n.free_memory_bytes, n.name))
            if node.free_devices > 0 and (node.free_pods is None or node.free_pods > 0)
        ]
        self.routings = {with_profile: Routing(topology, with_profile) for with_profile in (False, True)}
        self.chooser = ExchangeChooser(topology, self.routings[False])


@dataclass(frozen=True)
class DeviceMapping:
    """An assignment of each stage's ranks to nodes and pods."""

    cluster: Cluster
    stage_machines: StageMachines
    dims: ParallelDims
    pod_per_node: bool
    """Whether the stages on one node share a pod. Otherwise each has its own."""

    @cached_property
    def ranks_on(self) -> Counter[CostedMachine]:
        ranks: Counter[CostedMachine] = Counter()
        for stage in self.stage_machines:
            for machine, count in stage:
                ranks[machine] += count
        return ranks

    @cached_property
    def stages_on(self) -> Counter[CostedMachine]:
        return Counter(machine for stage in self.stage_machines for machine, _ in stage)

    @cached_property
    def shares_pods(self) -> bool:
        return self.pod_per_node and max(self.stages_on.values()) > 1

    def pods_on(self, machine: CostedMachine) -> int:
        return 1 if self.pod_per_node else self.stages_on[machine]

    @property
    def has_room(self) -> bool:
        return all(
            ranks <= machine.node.free_devices and self.pods_on(machine) <= (machine.node.free_pods or ranks)
            for machine, ranks in self.ranks_on.items()
        )

    def host_bytes(self, machine: CostedMachine) -> int:
        """Returns the node's free memory that its pods' own overhead leaves for the ranks."""
        return machine.node.free_memory_bytes - self.pods_on(machine) * machine.node.pod_memory_bytes

    @cached_property
    def profile(self) -> str | None:
        """The network profile, if all nodes have the same one. NCCL uses one network for the whole gang."""
        profiles = {machine.profile for machine in self.ranks_on}
        several_pods = sum(map(self.pods_on, self.ranks_on)) > 1
        return profiles.pop() if len(profiles) == 1 and several_pods else None

    @cached_property
    def stage_devices(self) -> list[Device]:
        return [
            stage[0][0].device if len(stage) == 1 else slowest({machine.device for machine, _ in stage})
            for stage in self.stage_machines
        ]

    @cached_property
    def devices(self) -> Counter[Device]:
        """How many stages run on each kind of device."""
        return Counter(self.stage_devices)

    @cached_property
    def stage_ranks(self) -> list[StageRanks]:
        """Like `stage_machines`, with the size of the pod that holds the ranks."""
        return [
            tuple(NodeRanks(m, ranks, self.ranks_on[m] if self.pod_per_node else ranks) for m, ranks in stage)
            for stage in self.stage_machines
        ]

    @cached_property
    def group_links(self) -> list[Link]:
        """For each stage, the link between the ranks of one group."""
        size = group_size(self.dims)
        return [self._routing.group_link(ranks, size) for ranks in self.stage_ranks]

    def subgroup_links(self, config: ParallelConfig) -> list[GroupLinks]:
        """For each stage, the links within its context, expert and shard groups."""
        ranks, expert, size = self.dims.gradient_ranks, config.expert, group_size(self.dims)
        shards, expert_shards = config.shard_ranks, config.expert_shard_ranks
        if (self.dims.context, expert, shards) == (1, 1, 1):
            return [GroupLinks()] * self.dims.stages
        expert_copies = ranks // expert // expert_shards
        by_ring = config.context_exchange == "ring"
        groups: dict[str, tuple[int, int, Pattern]] = {
            "context_link": (self.dims.context, 1, "neighbours" if by_ring else "all-to-all"),
            "expert_link": (expert, 1, "all-to-all"),
            "shard_link": (shards, 1, "collective"),
            "copy_link": (ranks // shards if config.sharded else 1, shards, "collective"),
            "expert_shard_link": (expert_shards if expert > 1 else 1, expert, "collective"),
            "expert_copy_link": (expert_copies if expert > 1 else 1, expert * expert_shards, "collective"),
        }
        if (key := tuple(groups.values())) not in self._subgroup_links:
            link_of = self._routing.subgroup_link
            self._subgroup_links[key] = [
                GroupLinks(**{name: link_of(stage, size, *group) for name, group in groups.items()})
                for stage in self.stage_ranks
            ]
        return self._subgroup_links[key]

    @cached_property
    def _subgroup_links(self) -> dict[object, list[GroupLinks]]:
        return {}

    @cached_property
    def hops(self) -> list[Route]:
        """The routes from each stage to the next, and from the last back to the first."""
        return [self.hop(stage, (stage + 1) % self.dims.stages) for stage in range(self.dims.stages)]

    @cached_property
    def hops_back(self) -> list[Route]:
        """The routes from each stage to the one before."""
        return [self.hop(stage, stage - 1) for stage in range(self.dims.stages)]

    def rank_devices(self, stage: int) -> list[Device]:
        return [machine.device for machine, ranks in self.stage_machines[stage] for _ in range(ranks)]

    def hop(self, sender: int, receiver: int) -> Route:
        return self._routing.hop(self.stage_ranks[sender], self.stage_ranks[receiver])

    def exchange(self, rules: ExchangeRules, gradient_bytes: float) -> ExchangeChoice:
        key = rules, gradient_bytes
        if key not in self._exchanges:
            self._exchanges[key] = self.cluster.chooser.choose(
                self.stage_ranks, self.dims, self._routing, *key
            )
        return self._exchanges[key]

    @cached_property
    def _exchanges(self) -> dict[tuple[ExchangeRules, float], ExchangeChoice]:
        return {}

    def in_order(self, stages: Sequence[int]) -> "DeviceMapping":
        """Returns the mapping of only these stages, in this order."""
        machines, dims = tuple(self.stage_machines[s] for s in stages), self.dims._replace(stages=len(stages))
        return DeviceMapping(self.cluster, machines, dims, self.pod_per_node)

    @property
    def _routing(self) -> Routing:
        return self.cluster.routings[self.profile is not None]
