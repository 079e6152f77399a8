"""The sets of nodes worth trying for a job, and the layouts that each offers for a shape."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from autostage.api.resources.job import MAX_DEVICES, PodLayout
from autostage.placement.gradients.tiers import place_of
from autostage.placement.hardware.device import Device
from autostage.placement.hardware.network import Machine
from autostage.placement.hardware.peers import peer_link
from autostage.placement.search.shapes import Shape
from autostage.placement.seating.layouts import Cluster, Layout, Seating
from autostage.placement.seating.packing import Counts, Packed, Packing, domains_of, pack

_MAX_KINDS = 24
_MAX_ZONES = 2
_MAX_COUNTS = 6

Kind = tuple[Machine, ...]
"""Nodes with the same device, the same links inside and the same network profile."""


class Pool:
    """Kinds of node that a plan draws on in turn. A stage mixes kinds only out of what is left over."""

    def __init__(self, cluster: Cluster, kinds: Sequence[Kind], pod_layout: PodLayout) -> None:
        self._cluster = cluster
        self._machines = [machine for kind in kinds for machine in kind]
        nodes = [machine.node for machine in self._machines]
        ends = np.cumsum([len(kind) for kind in kinds])
        self._kinds = [slice(end - len(kind), end) for kind, end in zip(kinds, ends, strict=True)]
        self._domains = domains_of(self._machines)
        self._free = np.array([min(node.free_devices, MAX_DEVICES) for node in nodes])
        self._pods = np.array([min(node.free_pods or MAX_DEVICES, MAX_DEVICES) for node in nodes])
        self._host = np.array([node.free_memory_bytes - node.pod_memory_bytes for node in nodes], dtype=float)
        self._roomy_below = float((self._host / self._free).min())
        self._pod_choices = pod_choices(self._machines, pod_layout)
        self._host_per_rank: dict[int, float] = {}
        self._known: dict[tuple[int, int, int, bytes], list[Layout]] = {}
        self.lesser: Pool | None = None
        self.devices = int(self._free.sum())
        self._supply: Counter[Device] = Counter()
        for machine in self._machines:
            self._supply[machine.device] += machine.node.free_devices

    def layouts(self, shape: Shape, rank_host_bytes: float = 0) -> list[Layout]:
        """On as few nodes as have the devices, and `rank_host_bytes` of host memory for each rank."""
        tight = rank_host_bytes > max(self._roomy_below, 0)
        room = np.clip(self._host // rank_host_bytes, 0, self._free).astype(int) if tight else self._free
        key = (shape.stages, shape.replicas, shape.tensor, room.tobytes() if tight else b"")
        if key not in self._known:
            self._known[key] = list(dict.fromkeys(self._layouts(shape, room // shape.tensor)))
        return self._known[key]

    def first_devices(self, count: int) -> Counter[Device]:
        taken: Counter[Device] = Counter()
        for device, free in self._supply.items():
            taken[device] = min(free, count - taken.total())
        return +taken

    def whole_node_counts(self, fewest: int, most: int) -> list[int]:
        """Some numbers of devices that end with a node, or at a limit, and that need its last kind."""
        fewest, most = (
            max(fewest, self.devices - int(self._free[self._kinds[-1]].sum()) + 1),
            min(most, self.devices),
        )
        ends = self._free.cumsum()
        counts = sorted({*ends[(ends >= fewest) & (ends <= most)].tolist(), most}) if fewest <= most else []
        return counts[:: -math.ceil(len(counts) / _MAX_COUNTS) or 1]

    def layouts_of_one_stage(self, shape: Shape) -> list[Layout]:
        """It uses each kind up before it takes the next."""
        if len(self._kinds) == 1:
            return self.layouts(shape)
        taken = np.clip(shape.devices - (self._free.cumsum() - self._free), 0, self._free).tolist()
        seats = [(machine, ranks) for machine, ranks in zip(self._machines, taken, strict=True) if ranks]
        return [Layout(self._cluster, (_rack_by_rack(seats),), 1, False)]

    def is_needless(self, shape: Shape) -> bool:
        """Whether the pool without its last kind would give the same layouts."""
        if self.lesser is None or self.lesser.devices < shape.devices:
            return False
        if self.lesser._host.max() < self._host.max():
            return False
        return self.lesser.is_needless(shape) or any(self.lesser.layouts(shape))

    def is_roomy(self, rank_host_bytes: float) -> bool:
        return rank_host_bytes <= self._roomy_below

    def rank_host_bytes(self, shape: Shape) -> float:
        """The most host memory that each rank can have, however the ranks are spread."""
        if shape.devices not in self._host_per_rank:
            ranks = np.arange(1, min(self._free.max(), shape.devices) + 1)
            each = np.where(ranks <= self._free[:, None], self._host[:, None] / ranks, 0)
            single_node = self._cluster.topology.single_node
            most = each[:, -1].max() if single_node else np.sort(each, axis=None)[-shape.devices]
            self._host_per_rank[shape.devices] = max(float(most), 1)
        return self._host_per_rank[shape.devices]

    def _layouts(self, shape: Shape, room: Counts) -> Iterator[Layout]:
        if room.sum() < shape.stages * shape.replicas:
            return
        packings = [Packing.NEAR]
        packings += [Packing.ROOMY] * bool(self._domains.any() and shape.replicas > 1)
        packings += [Packing.ACROSS] * (shape.stages > 1 and shape.replicas > 1)
        for packing in packings:
            seating = None
            for per_node in self._pod_choices:
                if seating is None or self._pods.min() < MAX_DEVICES:
                    pods = np.full_like(room, MAX_DEVICES) if per_node else self._pods.copy()
                    seating = self._seat(shape, room.copy(), pods, packing)
                if seating is not None:
                    layout = Layout(self._cluster, seating, shape.tensor, per_node)
                    if per_node and not layout.shares_pods:
                        layout = Layout(self._cluster, seating, shape.tensor, False)
                    one_node = len(layout.ranks_on) == 1
                    if layout.has_room and (one_node or not self._cluster.topology.single_node):
                        yield layout

    def _seat(self, shape: Shape, room: Counts, pods: Counts, packing: Packing) -> Seating | None:
        stages: list[tuple[tuple[Machine, int], ...]] = []
        everything = [slice(0, len(room))] * (len(self._kinds) > 1)
        for kind in self._kinds + everything:
            usable = np.minimum(room[kind], np.maximum(pods[kind], 0) * shape.replicas).sum()
            if count := min(shape.stages - len(stages), int(usable) // shape.replicas):
                left = np.maximum(pods[kind], 0, out=pods[kind])
                packed = pack(self._domains[:, kind], room[kind], left, count, shape.replicas, packing)
                named = self._named(packed or [], kind.start, shape.tensor)
                # A ring should enter each rack once. Across, a replica's stages must stay side by side.
                stages += named if packing is Packing.ACROSS else map(_rack_by_rack, named)
        return tuple(stages) if len(stages) == shape.stages else None

    def _named(self, packed: Packed, first: int, tensor: int) -> Seating:
        return tuple(
            tuple((self._machines[first + node], count * tensor) for node, count in stage.items())
            for stage in packed
        )


def _rack_by_rack(seats: Sequence[tuple[Machine, int]]) -> tuple[tuple[Machine, int], ...]:
    return tuple(sorted(seats, key=lambda seat: place_of(seat[0].node)))


def pod_choices(machines: Sequence[Machine], pod_layout: PodLayout) -> tuple[bool, ...]:
    """The values of `Layout.pod_per_node` that are allowed and could make a difference."""
    if pod_layout != "Auto":
        return (pod_layout == "PerNode",)
    matters = any(not m.device.is_cpu or m.node.free_pods or m.node.pod_memory_bytes for m in machines)
    return (False, True) if matters else (False,)


def pools_of(cluster: Cluster, pod_layout: PodLayout) -> list[Pool]:
    """Each kind alone; then the fastest kinds together, overall and for each device, profile and zone."""
    kinds = _kinds(cluster)
    if cluster.topology.single_node:
        return [Pool(cluster, [kind], pod_layout) for kind in kinds]
    if len(kinds) > _MAX_KINDS:
        kept = {max(kinds, key=_memory), kinds[0], *sorted(kinds, key=_throughput)[3 - _MAX_KINDS :]}
        rest = tuple(machine for kind in kinds if kind not in kept for machine in kind)
        kinds = [*(kind for kind in kinds if kind in kept), rest]

    families = [kinds]
    families += [[k for k in kinds if k[0].profile == name] for name in {k[0].profile: 0 for k in kinds}]
    families += [[k for k in kinds if k[0].device == device] for device in {k[0].device: 0 for k in kinds}]
    choices: list[tuple[Kind, ...]] = [(kind,) for kind in kinds]
    choices += [tuple(family[:count]) for family in families for count in range(2, len(family) + 1)]
    choices.append(tuple(sorted(kinds, key=_memory, reverse=True)))
    choices += _by_zone(kinds)
    pools = {choice: Pool(cluster, choice, pod_layout) for choice in dict.fromkeys(choices) if choice}
    for choice, pool in pools.items():
        pool.lesser = pools.get(choice[:-1])
    return list(pools.values())


def _kinds(cluster: Cluster) -> list[Kind]:
    """Fastest first."""

    def rank(machine: Machine) -> tuple[float | str, ...]:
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


def _by_zone(kinds: list[Kind]) -> list[tuple[Kind, ...]]:
    zones = {
        zone: tuple(filter(None, (tuple(m for m in kind if m.node.zone == zone) for kind in kinds)))
        for zone in dict.fromkeys(machine.node.zone for kind in kinds for machine in kind)
    }
    return sorted(zones.values(), key=lambda zone: -sum(map(_throughput, zone)))[:_MAX_ZONES]


def _memory(kind: Kind) -> int:
    return kind[0].device.memory_bytes or 0


def _throughput(kind: Kind) -> float:
    return sum(machine.node.free_devices * machine.device.flops_per_second for machine in kind)
