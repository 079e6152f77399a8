"""`DeviceMapping`: the nodes and pods that hold each stage's ranks, and the routes between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import Precision
from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.gradients.choice import ExchangeChoice, ExchangeChooser
from autostage.placement.hardware.device import Device, slowest
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.network import CostedMachine, NodeRanks, Route, Routing, StageRanks
from autostage.placement.hardware.node_devices import device_of

StageMachines = tuple[tuple[tuple[CostedMachine, int], ...], ...]
"""For each stage, its nodes with the number of its ranks on each."""


class MappedStage(NamedTuple):
    """One stage's ranks, with the device and the tensor-parallel link that they are costed by."""

    stage_ranks: StageRanks
    device: Device
    tensor_link: Link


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
    tensor: int
    pod_per_node: bool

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
    def stages(self) -> list[MappedStage]:
        stages = []
        for stage, device in zip(self.stage_machines, self.stage_devices, strict=True):
            stage_ranks = tuple(
                NodeRanks(m, ranks, self.ranks_on[m] if self.pod_per_node else ranks) for m, ranks in stage
            )
            stages.append(
                MappedStage(stage_ranks, device, self._routing.tensor_link(stage_ranks, self.tensor))
            )
        return stages

    @cached_property
    def hops(self) -> list[Route]:
        """The routes from each stage to the next, and from the last back to the first."""
        return self._routes(self.stages, [*self.stages[1:], self.stages[0]])

    @cached_property
    def hops_back(self) -> list[Route]:
        """The routes from each stage to the one before."""
        return self._routes(self.stages, [self.stages[-1], *self.stages[:-1]])

    def rank_devices(self, stage: int) -> list[Device]:
        return [machine.device for machine, ranks in self.stage_machines[stage] for _ in range(ranks)]

    def hop(self, sender: int, receiver: int) -> Route:
        return self._routing.hop(self.stages[sender].stage_ranks, self.stages[receiver].stage_ranks)

    def exchange(self, rules: ExchangeRules, gradient_bytes: float) -> ExchangeChoice:
        key = rules, gradient_bytes
        if key not in self._exchanges:
            ranks = [stage.stage_ranks for stage in self.stages]
            self._exchanges[key] = self.cluster.chooser.choose(ranks, self.tensor, self._routing, *key)
        return self._exchanges[key]

    @cached_property
    def _exchanges(self) -> dict[tuple[ExchangeRules, float], ExchangeChoice]:
        return {}

    def in_order(self, stages: Sequence[int]) -> "DeviceMapping":
        return DeviceMapping(
            self.cluster, tuple(self.stage_machines[s] for s in stages), self.tensor, self.pod_per_node
        )

    @property
    def _routing(self) -> Routing:
        return self.cluster.routings[self.profile is not None]

    def _routes(self, senders: list[MappedStage], receivers: list[MappedStage]) -> list[Route]:
        return [
            self._routing.hop(a.stage_ranks, b.stage_ranks) for a, b in zip(senders, receivers, strict=True)
        ]
