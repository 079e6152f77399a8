"""The nodes and pods that hold each stage's ranks, and the routes between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import Precision
from autostage.placement.gradients.choice import Choice, Chooser
from autostage.placement.gradients.rules import Rules
from autostage.placement.hardware.catalogue import device_of
from autostage.placement.hardware.device import Device, slowest
from autostage.placement.hardware.link import Link
from autostage.placement.hardware.network import Machine, Route, Seat, Seats, Wiring

Seating = tuple[tuple[tuple[Machine, int], ...], ...]
"""For each stage, its nodes with the number of its ranks on each."""


class Group(NamedTuple):
    """The devices of one stage."""

    seats: Seats
    device: Device
    tensor_link: Link


class Cluster:
    """The nodes that could take a pod, roomiest first."""

    def __init__(self, topology: Topology, precision: Precision) -> None:
        self.topology = topology
        self.machines = [
            Machine(node, device_of(node, topology, precision))
            for node in sorted(topology.nodes, key=lambda n: (-n.free_devices, -n.free_memory_bytes, n.name))
            if node.free_devices > 0 and (node.free_pods is None or node.free_pods > 0)
        ]
        self.wirings = {with_profile: Wiring(topology, with_profile) for with_profile in (False, True)}
        self.chooser = Chooser(topology, self.wirings[False])


@dataclass(frozen=True)
class Layout:
    cluster: Cluster
    seating: Seating
    tensor: int
    pod_per_node: bool

    @cached_property
    def ranks_on(self) -> Counter[Machine]:
        ranks: Counter[Machine] = Counter()
        for stage in self.seating:
            for machine, count in stage:
                ranks[machine] += count
        return ranks

    @cached_property
    def stages_on(self) -> Counter[Machine]:
        return Counter(machine for stage in self.seating for machine, _ in stage)

    @cached_property
    def shares_pods(self) -> bool:
        return self.pod_per_node and max(self.stages_on.values()) > 1

    def pods_on(self, machine: Machine) -> int:
        return 1 if self.pod_per_node else self.stages_on[machine]

    @property
    def has_room(self) -> bool:
        return all(
            ranks <= machine.node.free_devices and self.pods_on(machine) <= (machine.node.free_pods or ranks)
            for machine, ranks in self.ranks_on.items()
        )

    def host_bytes(self, machine: Machine) -> int:
        """What is left for the ranks on a node."""
        return machine.node.free_memory_bytes - self.pods_on(machine) * machine.node.pod_memory_bytes

    @cached_property
    def profile(self) -> str | None:
        """NCCL uses one network for the whole gang, so every node must have the same."""
        profiles = {machine.profile for machine in self.ranks_on}
        several_pods = sum(map(self.pods_on, self.ranks_on)) > 1
        return profiles.pop() if len(profiles) == 1 and several_pods else None

    @cached_property
    def stage_devices(self) -> list[Device]:
        return [
            stage[0][0].device if len(stage) == 1 else slowest({machine.device for machine, _ in stage})
            for stage in self.seating
        ]

    @cached_property
    def devices(self) -> Counter[Device]:
        """How many stages run on each kind of device."""
        return Counter(self.stage_devices)

    @cached_property
    def groups(self) -> list[Group]:
        groups = []
        for stage, device in zip(self.seating, self.stage_devices, strict=True):
            seats = tuple(
                Seat(m, ranks, self.ranks_on[m] if self.pod_per_node else ranks) for m, ranks in stage
            )
            groups.append(Group(seats, device, self._wiring.tensor_link(seats, self.tensor)))
        return groups

    @cached_property
    def hops(self) -> list[Route]:
        """From each stage to the next, and from the last back to the first."""
        return self._routes(self.groups, [*self.groups[1:], self.groups[0]])

    @cached_property
    def hops_back(self) -> list[Route]:
        """From each stage to the one before."""
        return self._routes(self.groups, [self.groups[-1], *self.groups[:-1]])

    def hop(self, sender: int, receiver: int) -> Route:
        return self._wiring.hop(self.groups[sender].seats, self.groups[receiver].seats)

    def exchange(self, rules: Rules, gradient_bytes: float) -> Choice:
        key = rules, gradient_bytes
        if key not in self._exchanges:
            stages = [group.seats for group in self.groups]
            self._exchanges[key] = self.cluster.chooser.choose(stages, self.tensor, self._wiring, *key)
        return self._exchanges[key]

    @cached_property
    def _exchanges(self) -> dict[tuple[Rules, float], Choice]:
        return {}

    def in_order(self, stages: Sequence[int]) -> "Layout":
        return Layout(self.cluster, tuple(self.seating[s] for s in stages), self.tensor, self.pod_per_node)

    @property
    def _wiring(self) -> Wiring:
        return self.cluster.wirings[self.profile is not None]

    def _routes(self, senders: list[Group], receivers: list[Group]) -> list[Route]:
        return [self._wiring.hop(a.seats, b.seats) for a, b in zip(senders, receivers, strict=True)]
