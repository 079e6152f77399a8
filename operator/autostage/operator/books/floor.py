"""The nodes at one moment, numbered for the policy's arrays."""

from collections.abc import Iterable, Mapping

import numpy as np

from autostage.operator.capacity.requests import GPU, UNIT, Resources, free_on
from autostage.operator.hardware.gpus import gpus_of
from autostage.operator.objects import Object, is_ready, name_of
from autostage.operator.scheduling.picture import Amounts, Seats
from autostage.operator.scheduling.teams import Counts


def amounts_of(resources: Resources) -> Amounts:
    return np.array([resources.get(name, 0) / UNIT for name in (GPU, "cpu", "memory")])


class Floor:
    def __init__(self, nodes: Iterable[Object]) -> None:
        self.nodes = sorted(nodes, key=name_of)
        self.names = list(map(name_of, self.nodes))
        self.index = {name: index for index, name in enumerate(self.names)}
        self.by_name = dict(zip(self.names, self.nodes, strict=True))
        self.ready = {name_of(node) for node in self.nodes if is_ready(node)}
        self.products = [gpus_of(node).product or "" for node in self.nodes]
        self.allocatable = np.array([amounts_of(free_on(node, {})) for node in self.nodes]).reshape(-1, 3)
        self.nowhere: Counts = np.zeros(len(self.nodes), np.int64)

    @property
    def gpus(self) -> int:
        return int(self.allocatable[:, 0].sum())

    def free(self, usage: Mapping[str, Resources]) -> Amounts:
        return self.allocatable - np.array([amounts_of(usage.get(name, {})) for name in self.names]).reshape(
            -1, 3
        )

    def seats(self, devices: Mapping[str, int]) -> Seats:
        return {self.index[name]: count for name, count in devices.items() if name in self.index}

    def named(self, seats: Seats) -> dict[str, int]:
        return {self.names[node]: count for node, count in seats.items()}
