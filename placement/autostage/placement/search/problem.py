"""A graph on a cluster: what every search, and anyone who wants a plan's cost, starts from."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import Precision
from autostage.placement.branched.split import split_with
from autostage.placement.costs.chain import Chain, Chains
from autostage.placement.gradients.rules import Rules
from autostage.placement.hardware.network import Machine
from autostage.placement.search.candidate import Candidate, Split
from autostage.placement.search.shapes import Shape
from autostage.placement.search.uneven import UnevenSplit
from autostage.placement.seating.layouts import Cluster, Layout
from autostage.placement.simulation.schedules import Order, slack_in

NamedSeats = Sequence[Sequence[tuple[str, int]]]
"""For each stage, its nodes' names with the number of its ranks on each."""


class Problem:
    def __init__(
        self, graph: Graph, topology: Topology, precision: Precision, profiles: Sequence[Profile] = ()
    ) -> None:
        self.graph, self.topology, self._precision = graph, topology, precision
        self.chains = Chains(graph, profiles)
        self.cluster = Cluster(topology, precision)

    def on(self, topology: Topology) -> "Problem":
        """The same graph on another cluster."""
        other = Problem(self.graph, topology, self._precision)
        other.chains = self.chains
        return other

    def split(
        self,
        shape: Shape,
        seats: NamedSeats,
        cuts: Sequence[int],
        recompute: Sequence[bool],
        pod_per_node: bool = False,
        op_order: Sequence[int] = (),
        slack: tuple[int, ...] = (),
    ) -> Split:
        """A plan made elsewhere. `cuts` are the indices of the ops that begin each chunk but the first."""
        chain = self.chains[shape.tensor]
        chain = chain.reordered(op_order) if op_order else chain
        seating = tuple(tuple((self._named[name], ranks) for name, ranks in stage) for stage in seats)
        layout = Layout(self.cluster, seating, shape.tensor, pod_per_node)
        if (
            not layout.has_room
            or [sum(n for _, n in stage) for stage in seats] != [shape.replicas * shape.tensor] * shape.stages
        ):
            raise ValueError("the seats do not match the shape, or the nodes lack the devices")
        return Split(Candidate(chain, shape, layout, slack), _positions(chain, cuts), list(recompute))

    def split_of(self, plan: Plan) -> Split:
        degrees = (len(plan.stages), plan.replicas, plan.tensor, plan.microbatches, plan.micro_batch_size)
        seats = [Counter[str]() for _ in plan.stages]
        for rank, node in sorted((rank, pod.node) for pod in plan.pods for rank in pod.ranks):
            seats[plan.dims.position(rank).stage][node] += 1
        actions = [stage.actions for stage in plan.stages]
        split = self.split(
            Shape(
                *degrees,
                plan.schedule,
                plan.sharded,
                None,
                Rules.of_plan(plan.exchange),
                plan.division.rewritten,
                plan.division.exchanges,
            ),
            [list(stage.items()) for stage in seats],
            [chunk.start for chunk in plan.chunks[1:]],
            [stage.recompute for stage in plan.stages],
            pod_per_node=len(plan.pods) < sum(map(len, seats)),
            op_order=plan.op_order,
            slack=() if plan.branched else slack_in(plan.schedule, actions),
        )
        if plan.branched:
            return split_with(split, Order.of_actions(actions))
        if plan.replica_sizes:
            return UnevenSplit(split.candidate, split.positions, split.recompute, plan.replica_sizes)
        return split

    @cached_property
    def _named(self) -> dict[str, Machine]:
        return {machine.node.name: machine for machine in self.cluster.machines}


def _positions(chain: Chain, cuts: Sequence[int]) -> list[int]:
    if illegal := set(cuts).difference(chain.op_index.tolist()):
        raise ValueError(f"the graph cannot be cut before op {min(illegal)}")
    return [0, *np.searchsorted(chain.op_index, cuts).tolist(), chain.atoms]
