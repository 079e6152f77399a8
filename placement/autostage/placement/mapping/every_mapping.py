"""Enumerates every mapping on a small cluster, for the exhaustive search."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations_with_replacement, islice

from autostage.api.dims import ParallelDims
from autostage.api.resources.job import PodLayout
from autostage.placement.config.degrees import group_size
from autostage.placement.hardware.network import CostedMachine
from autostage.placement.mapping.device_mapping import Cluster, DeviceMapping, StageMachines
from autostage.placement.mapping.pools import pod_choices

_MAX_NODES = 6
_MAX_REPLICAS = 8
_MAX_ASSIGNMENTS = 200


def every_mapping(cluster: Cluster, dims: ParallelDims, pod_layout: PodLayout) -> list[DeviceMapping] | None:
    """Returns None if there are too many.

    Of mappings that differ only by swapping equal nodes, one is kept.
    """
    machines = cluster.machines
    if len(machines) > _MAX_NODES or (len(machines) > 1 and dims.gradient_ranks > _MAX_REPLICAS):
        return None
    room = {machine: machine.node.free_devices // group_size(dims) for machine in machines}
    if sum(room.values()) < dims.stages * dims.gradient_ranks:
        return []
    assignments = list(islice(_assignments(room, dims, dims.stages), _MAX_ASSIGNMENTS + 1))
    if len(assignments) > _MAX_ASSIGNMENTS:
        return None

    alike = {m: m.node.model_dump_json(exclude={"name"}) for m in machines}
    distinct: dict[object, StageMachines] = {}
    for stage_machines in assignments:
        numbers: dict[CostedMachine, int] = {}
        pattern = [
            [(alike[m], numbers.setdefault(m, len(numbers)), n) for m, n in stage] for stage in stage_machines
        ]
        if len(numbers) == 1 or not cluster.topology.single_node:
            distinct.setdefault(tuple(map(tuple, pattern)), stage_machines)
    choices = pod_choices(machines, pod_layout)
    mappings = [DeviceMapping(cluster, s, dims, per_node) for s in distinct.values() for per_node in choices]
    return [one for one in mappings if one.has_room and (one.pod_per_node == choices[0] or one.shares_pods)]


def _assignments(room: dict[CostedMachine, int], dims: ParallelDims, stages: int) -> Iterator[StageMachines]:
    if not stages:
        yield ()
        return
    for chosen in map(Counter, combinations_with_replacement(filter(room.get, room), dims.gradient_ranks)):
        if all(count <= room[machine] for machine, count in chosen.items()):
            stage = tuple((machine, count * group_size(dims)) for machine, count in chosen.items())
            left = {machine: count - chosen[machine] for machine, count in room.items()}
            yield from ((stage, *rest) for rest in _assignments(left, dims, stages - 1))
