"""The sets of nodes worth trying for a job, and the mappings that each offers for given degrees."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from autostage.api.dims import ParallelDims
from autostage.api.resources.job import MAX_DEVICES, PodLayout
from autostage.placement.config.degrees import group_size
from autostage.placement.gradients.tiers import place_of
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.network import CostedMachine
from autostage.placement.hardware.peers import peer_link
from autostage.placement.mapping.device_mapping import Cluster, DeviceMapping, StageMachines
from autostage.placement.mapping.packing import Counts, Packed, Packing, domains_of, pack

_MAX_KINDS = 24
_MAX_ZONES = 2
_MAX_COUNTS = 6

MachineKind = tuple[CostedMachine, ...]
"""Nodes with the same device, the same links inside and the same network profile."""


class MachinePool:
    """A list of kinds of node, which a mapping fills one kind after the other.

    A stage spans kinds only if it is made of the devices that the other stages left over.
    """

    def __init__(self, cluster: Cluster, kinds: Sequence[MachineKind], pod_layout: PodLayout) -> None:
        self._cluster = cluster
        self._machines = [machine for kind in kinds for machine in kind]
        nodes = [machine.node for machine in self._machines]
        ends = np.cumsum([len(kind) for kind in kinds])
        self._kinds = [slice(end - len(kind), end) for kind, end in zip(kinds, ends, strict=True)]
        self._domains = domains_of(self._machines)
        self._free = np.array([min(node.free_devices, MAX_DEVICES) for node in nodes])
        self._pods = np.array([min(node.free_pods or MAX_DEVICES, MAX_DEVICES) for node in nodes])
        self._host = np.array([node.free_memory_bytes - node.pod_memory_bytes for node in nodes], dtype=float)
        self._least_host_bytes = float((self._host / self._free).min())
        self._pod_choices = pod_choices(self._machines, pod_layout)
        self._host_per_rank: dict[int, float] = {}
        self._known: dict[tuple[ParallelDims, bytes], list[DeviceMapping]] = {}
        self.without_last_kind: MachinePool | None = None
        self.devices = int(self._free.sum())
        self._supply: Counter[Device] = Counter()
        for machine in self._machines:
            self._supply[machine.device] += machine.node.free_devices

    def mappings(self, dims: ParallelDims, rank_host_bytes: float = 0) -> list[DeviceMapping]:
        """Returns mappings on the fewest nodes that have the devices, and `rank_host_bytes` for each rank."""
        tight = rank_host_bytes > max(self._least_host_bytes, 0)
        room = np.clip(self._host // rank_host_bytes, 0, self._free).astype(int) if tight else self._free
        key = (dims, room.tobytes() if tight else b"")
        if key not in self._known:
            self._known[key] = list(dict.fromkeys(self._mappings(dims, room // group_size(dims))))
        return self._known[key]

    def first_devices(self, count: int) -> Counter[Device]:
        """Returns how many devices of each model are among the pool's first `count`."""
        taken: Counter[Device] = Counter()
        for device, free in self._supply.items():
            taken[device] = min(free, count - taken.total())
        return +taken

    def whole_node_counts(self, fewest: int, most: int) -> list[int]:
        """Returns a few device counts that fill whole nodes, or equal `most`, and reach the last kind."""
        fewest, most = (
            max(fewest, self.devices - int(self._free[self._kinds[-1]].sum()) + 1),
            min(most, self.devices),
        )
        ends = self._free.cumsum()
        counts = sorted({*ends[(ends >= fewest) & (ends <= most)].tolist(), most}) if fewest <= most else []
        return counts[:: -math.ceil(len(counts) / _MAX_COUNTS) or 1]

    def mappings_of_one_stage(self, dims: ParallelDims) -> list[DeviceMapping]:
        """Like `mappings`, for a single stage that uses each kind up before it takes the next."""
        if len(self._kinds) == 1:
            return self.mappings(dims)
        taken = np.clip(dims.devices - (self._free.cumsum() - self._free), 0, self._free).tolist()
        machines = [(machine, ranks) for machine, ranks in zip(self._machines, taken, strict=True) if ranks]
        return [DeviceMapping(self._cluster, (_rack_by_rack(machines),), dims, False)]

    def is_redundant(self, dims: ParallelDims) -> bool:
        """Whether the pool without its last kind would give the same mappings."""
        if self.without_last_kind is None or self.without_last_kind.devices < dims.devices:
            return False
        if self.without_last_kind._host.max() < self._host.max():
            return False
        return self.without_last_kind.is_redundant(dims) or any(self.without_last_kind.mappings(dims))

    def has_host_memory(self, rank_host_bytes: float) -> bool:
        """Whether every node has this much host memory for each of its free devices."""
        return rank_host_bytes <= self._least_host_bytes

    def rank_host_bytes(self, dims: ParallelDims) -> float:
        """The most host memory that each rank can have, however the ranks are spread."""
        if dims.devices not in self._host_per_rank:
            ranks = np.arange(1, min(self._free.max(), dims.devices) + 1)
            each = np.where(ranks <= self._free[:, None], self._host[:, None] / ranks, 0)
            single_node = self._cluster.topology.single_node
            most = each[:, -1].max() if single_node else np.sort(each, axis=None)[-dims.devices]
            self._host_per_rank[dims.devices] = max(float(most), 1)
        return self._host_per_rank[dims.devices]

    def _mappings(self, dims: ParallelDims, room: Counts) -> Iterator[DeviceMapping]:
        if room.sum() < dims.stages * dims.gradient_ranks:
            return
        packings = [Packing.NEAR]
        packings += [Packing.ROOMY] * bool(self._domains.any() and dims.gradient_ranks > 1)
        packings += [Packing.ACROSS] * (dims.stages > 1 and dims.gradient_ranks > 1)
        for packing in packings:
            stage_machines = None
            for per_node in self._pod_choices:
                if stage_machines is None or self._pods.min() < MAX_DEVICES:
                    pods = np.full_like(room, MAX_DEVICES) if per_node else self._pods.copy()
                    stage_machines = self._assign(dims, room.copy(), pods, packing)
                if stage_machines is not None:
                    mapping = DeviceMapping(self._cluster, stage_machines, dims, per_node)
                    if per_node and not mapping.shares_pods:
                        mapping = DeviceMapping(self._cluster, stage_machines, dims, False)
                    one_node = len(mapping.ranks_on) == 1
                    if mapping.has_room and (one_node or not self._cluster.topology.single_node):
                        yield mapping

    def _assign(
        self, dims: ParallelDims, room: Counts, pods: Counts, packing: Packing
    ) -> StageMachines | None:
        stages: list[tuple[tuple[CostedMachine, int], ...]] = []
        everything = [slice(0, len(room))] * (len(self._kinds) > 1)
        for kind in self._kinds + everything:
            usable = np.minimum(room[kind], np.maximum(pods[kind], 0) * dims.gradient_ranks).sum()
            if count := min(dims.stages - len(stages), int(usable) // dims.gradient_ranks):
                left = np.maximum(pods[kind], 0, out=pods[kind])
                packed = pack(self._domains[:, kind], room[kind], left, count, dims.gradient_ranks, packing)
                named = self._named(packed or [], kind.start, group_size(dims))
                # A ring should enter each rack once, but sorting would part the stages that ACROSS joined.
                stages += named if packing is Packing.ACROSS else map(_rack_by_rack, named)
        return tuple(stages) if len(stages) == dims.stages else None

    def _named(self, packed: Packed, first: int, size: int) -> StageMachines:
        return tuple(
            tuple((self._machines[first + node], count * size) for node, count in stage.items())
            for stage in packed
        )


def _rack_by_rack(machines: Sequence[tuple[CostedMachine, int]]) -> tuple[tuple[CostedMachine, int], ...]:
    return tuple(sorted(machines, key=lambda entry: place_of(entry[0].node)))


def pod_choices(machines: Sequence[CostedMachine], pod_layout: PodLayout) -> tuple[bool, ...]:
    """The values of `DeviceMapping.pod_per_node` that are allowed and could make a difference."""
    if pod_layout != "Auto":
        return (pod_layout == "PerNode",)
    matters = any(not m.device.is_cpu or m.node.free_pods or m.node.pod_memory_bytes for m in machines)
    return (False, True) if matters else (False,)


def pools_of(cluster: Cluster, pod_layout: PodLayout) -> list[MachinePool]:
    """Returns a pool of each kind, then of the fastest kinds, overall and by device, profile and zone."""
    kinds = _kinds(cluster)
    if cluster.topology.single_node:
        return [MachinePool(cluster, [kind], pod_layout) for kind in kinds]
    if len(kinds) > _MAX_KINDS:
        kept = {max(kinds, key=_memory), kinds[0], *sorted(kinds, key=_throughput)[3 - _MAX_KINDS :]}
        rest = tuple(machine for kind in kinds if kind not in kept for machine in kind)
        kinds = [*(kind for kind in kinds if kind in kept), rest]

    families = [kinds]
    families += [[k for k in kinds if k[0].profile == name] for name in {k[0].profile: 0 for k in kinds}]
    families += [[k for k in kinds if k[0].device == device] for device in {k[0].device: 0 for k in kinds}]
    choices: list[tuple[MachineKind, ...]] = [(kind,) for kind in kinds]
    choices += [tuple(family[:count]) for family in families for count in range(2, len(family) + 1)]
    choices.append(tuple(sorted(kinds, key=_memory, reverse=True)))
    choices += _by_zone(kinds)
    pools = {choice: MachinePool(cluster, choice, pod_layout) for choice in dict.fromkeys(choices) if choice}
    for choice, pool in pools.items():
        pool.without_last_kind = pools.get(choice[:-1])
    return list(pools.values())


def _kinds(cluster: Cluster) -> list[MachineKind]:
    """Groups the nodes by kind, fastest first."""

    def rank(machine: CostedMachine) -> tuple[float | str, ...]:
        node, device = machine.node, machine.device
        installed = len(node.gpus.gpus) if node.gpus else 2
        inside = peer_link(node, cluster.topology, installed, installed).bytes_per_second
        network = node.network if machine.profile and node.network else cluster.topology.fabric.tcp
        outside = network.gigabits_per_second * network.interfaces
        speeds = (device.flops_per_second, device.bytes_per_second, device.memory_bytes or 0, outside, inside)
        return *(-speed for speed in speeds), machine.profile or "", device.name

    ranks = {machine: rank(machine) for machine in cluster.machines}
    ordered = sorted(cluster.machines, key=ranks.__getitem__)
    return [tuple(kind) for _, kind in groupby(ordered, key=ranks.__getitem__)]


def _by_zone(kinds: list[MachineKind]) -> list[tuple[MachineKind, ...]]:
    zones = {
        zone: tuple(filter(None, (tuple(m for m in kind if m.node.zone == zone) for kind in kinds)))
        for zone in dict.fromkeys(machine.node.zone for kind in kinds for machine in kind)
    }
    return sorted(zones.values(), key=lambda zone: -sum(map(_throughput, zone)))[:_MAX_ZONES]


def _memory(kind: MachineKind) -> int:
    return kind[0].device.memory_bytes or 0


def _throughput(kind: MachineKind) -> float:
    return sum(machine.node.free_devices * machine.device.flops_per_second for machine in kind)
