"""Every way to seat a shape on a small cluster."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations_with_replacement, islice

from autostage.api.resources.job import PodLayout
from autostage.placement.hardware.network import Machine
from autostage.placement.search.shapes import Shape
from autostage.placement.seating.layouts import Cluster, Layout, Seating
from autostage.placement.seating.pools import pod_choices

_MAX_NODES = 6
_MAX_REPLICAS = 8
_MAX_SEATINGS = 200


def every_layout(cluster: Cluster, shape: Shape, pod_layout: PodLayout) -> list[Layout] | None:
    """None if there are too many. Of layouts that differ only by swapping equal nodes, one is kept."""
    machines = cluster.machines
    if len(machines) > _MAX_NODES or (len(machines) > 1 and shape.replicas > _MAX_REPLICAS):
        return None
    room = {machine: machine.node.free_devices // shape.tensor for machine in machines}
    if sum(room.values()) < shape.stages * shape.replicas:
        return []
    seatings = list(islice(_seatings(room, shape, shape.stages), _MAX_SEATINGS + 1))
    if len(seatings) > _MAX_SEATINGS:
        return None

    alike = {m: m.node.model_dump_json(exclude={"name"}) for m in machines}
    distinct: dict[object, Seating] = {}
    for seating in seatings:
        numbers: dict[Machine, int] = {}
        pattern = [
            [(alike[m], numbers.setdefault(m, len(numbers)), n) for m, n in stage] for stage in seating
        ]
        if len(numbers) == 1 or not cluster.topology.single_node:
            distinct.setdefault(tuple(map(tuple, pattern)), seating)
    choices = pod_choices(machines, pod_layout)
    layouts = [Layout(cluster, s, shape.tensor, per_node) for s in distinct.values() for per_node in choices]
    return [one for one in layouts if one.has_room and (one.pod_per_node == choices[0] or one.shares_pods)]


def _seatings(room: dict[Machine, int], shape: Shape, stages: int) -> Iterator[Seating]:
    if not stages:
        yield ()
        return
    for chosen in map(Counter, combinations_with_replacement(filter(room.get, room), shape.replicas)):
        if all(count <= room[machine] for machine, count in chosen.items()):
            stage = tuple((machine, count * shape.tensor) for machine, count in chosen.items())
            left = {machine: count - chosen[machine] for machine, count in room.items()}
            yield from ((stage, *rest) for rest in _seatings(left, shape, stages - 1))
