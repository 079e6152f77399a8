"""Picks the method for a layout, quickly enough to do so for each one that the search tries."""

from collections.abc import Sequence
from typing import NamedTuple

from autostage.api.documents.gradient_exchange import Method
from autostage.api.hardware.topology import AggregationPoint, Topology
from autostage.placement.costs.collectives import all_reduce
from autostage.placement.gradients.methods import METHODS, Offer, Replicas
from autostage.placement.gradients.rules import Rules
from autostage.placement.gradients.trees import nearest_points
from autostage.placement.hardware.network import Seats, Wiring

_HANDICAP: dict[Method, float] = {"ring": 1.0, "switch": 1.02, "hierarchical": 1.1, "aggregator": 1.15}
"""The library's is the best tried, and slots are scarce."""


class Choice(NamedTuple):
    method: Method
    offers: list[Offer]
    """For each stage."""
    points: list[AggregationPoint]


class Chooser:
    def __init__(self, topology: Topology, tcp: Wiring) -> None:
        self._topology, self._tcp = topology, tcp
        self._offers: dict[object, Offer | None] = {}

    def choose(
        self, stages: Sequence[Seats], tensor: int, wiring: Wiring, rules: Rules, gradient_bytes: float
    ) -> Choice:
        """`gradient_bytes` is about what a rank has."""
        alone = all(len(seats) == 1 for seats in stages)
        replicas = sum(seat.ranks for seat in stages[0]) // tensor
        methods = rules.methods if rules.pinned or not alone else rules.methods[-1:]
        choices: list[Choice] = []
        for method in methods:
            if choices and rules.pinned and method == "ring":
                break
            points = []
            if method == "aggregator" and self._topology.aggregation_points:
                nodes = [seat.machine.node for seat in dict.fromkeys(s for seats in stages for s in seats)]
                points = nearest_points(nodes, self._topology.aggregation_points, rules.most_aggregators)
            offers = [
                self._offer(method, Replicas(seats, tensor, wiring, self._tcp, points, alone))
                for seats in stages
            ]
            if all(offers):
                choices.append(Choice(method, list(filter(None, offers)), points))

        def seconds(choice: Choice) -> float:
            links = (offer.route.link for offer in choice.offers)
            each = [float(all_reduce(link, replicas, gradient_bytes * rules.sent_part)) for link in links]
            # All stages go through the same aggregators.
            shared = sum(
                time * max((part for port, part in offer.route.ports.items() if port[1] == "slot"), default=0)
                for time, offer in zip(each, choice.offers, strict=True)
            )
            return max(*each, shared) * _HANDICAP[choice.method]

        return min(choices, key=seconds) if choices[1:] else choices[0]

    def _offer(self, method: Method, stage: Replicas) -> Offer | None:
        key = method, stage.seats, stage.tensor, stage.wiring, stage.alone, *(p.name for p in stage.points)
        if key not in self._offers:
            self._offers[key] = METHODS[method](stage)
        return self._offers[key]
