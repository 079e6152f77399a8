"""Picks the method of gradient exchange for a mapping, quickly enough to do so for each that is tried."""

from collections.abc import Sequence
from typing import NamedTuple

from autostage.api.dims import ParallelDims
from autostage.api.documents.gradient_exchange import Method
from autostage.api.hardware.topology import AggregationPoint, Topology
from autostage.placement.config.degrees import group_size
from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.costs.collectives import all_reduce
from autostage.placement.gradients.methods import METHODS, StageExchange, StageReplicas
from autostage.placement.gradients.trees import nearest_points
from autostage.placement.hardware.network import Routing, StageRanks

_HANDICAP: dict[Method, float] = {"ring": 1.0, "switch": 1.02, "hierarchical": 1.1, "aggregator": 1.15}
"""Factors on each method's time. They favour the library's well-tried ring, and spare the scarce slots."""


class ExchangeChoice(NamedTuple):
    """The method of gradient exchange that a mapping gets, with its routes and aggregation points."""

    method: Method
    per_stage: list[StageExchange]
    points: list[AggregationPoint]


class ExchangeChooser:
    """Picks the fastest allowed method, and caches each stage's routes."""

    def __init__(self, topology: Topology, tcp: Routing) -> None:
        self._topology, self._tcp = topology, tcp
        self._known: dict[object, StageExchange | None] = {}

    def choose(
        self,
        stages: Sequence[StageRanks],
        dims: ParallelDims,
        routing: Routing,
        rules: ExchangeRules,
        gradient_bytes: float,
    ) -> ExchangeChoice:
        """`gradient_bytes` is about the size of one rank's gradients."""
        alone = all(len(stage_ranks) == 1 for stage_ranks in stages)
        methods = rules.methods if rules.pinned or not alone else rules.methods[-1:]
        choices: list[ExchangeChoice] = []
        for method in methods:
            if choices and rules.pinned and method == "ring":
                break
            points = []
            if method == "aggregator" and self._topology.aggregation_points:
                nodes = [
                    on_node.machine.node
                    for on_node in dict.fromkeys(s for stage_ranks in stages for s in stage_ranks)
                ]
                points = nearest_points(nodes, self._topology.aggregation_points, rules.most_aggregators)
            per_stage = [
                self._stage_exchange(
                    method, StageReplicas(stage_ranks, group_size(dims), routing, self._tcp, points, alone)
                )
                for stage_ranks in stages
            ]
            if all(per_stage):
                choices.append(ExchangeChoice(method, list(filter(None, per_stage)), points))

        def seconds(choice: ExchangeChoice) -> float:
            links = (one.route.link for one in choice.per_stage)
            each = [
                float(all_reduce(link, dims.gradient_ranks, gradient_bytes * rules.sent_part))
                for link in links
            ]
            # All stages go through the same aggregators.
            shared = sum(
                time * max((part for port, part in one.route.ports.items() if port[1] == "slot"), default=0)
                for time, one in zip(each, choice.per_stage, strict=True)
            )
            return max(*each, shared) * _HANDICAP[choice.method]

        return min(choices, key=seconds) if choices[1:] else choices[0]

    def _stage_exchange(self, method: Method, stage: StageReplicas) -> StageExchange | None:
        key = (
            method,
            stage.stage_ranks,
            stage.group_size,
            stage.routing,
            stage.alone,
            *(p.name for p in stage.points),
        )
        if key not in self._known:
            self._known[key] = METHODS[method](stage)
        return self._known[key]
