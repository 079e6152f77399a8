"""`Problem`: a graph on a cluster. Every search starts from one, and it can cost an existing plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import Precision
from autostage.placement.candidates.branched_split import branched_split
from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.config.exchange_rules import ExchangeRules
from autostage.placement.config.parallel_config import ParallelConfig, RecomputePins
from autostage.placement.costs.chain import Chain, Chains
from autostage.placement.costs.recomputation.ladder import Rung
from autostage.placement.hardware.network import CostedMachine
from autostage.placement.mapping.device_mapping import Cluster, DeviceMapping
from autostage.placement.schedules.pass_order import PassOrder
from autostage.placement.schedules.table import slack_in

StageNodeNames = Sequence[Sequence[tuple[str, int]]]
"""For each stage, its nodes' names with the number of its ranks on each."""


class Problem:
    """A graph on a cluster, with the cost tables that all searches for it share."""

    def __init__(
        self, graph: Graph, topology: Topology, precision: Precision, profiles: Sequence[Profile] = ()
    ) -> None:
        self.graph, self.topology, self._precision = graph, topology, precision
        self.chains = Chains(graph, profiles)
        self.cluster = Cluster(topology, precision)

    def on(self, topology: Topology) -> "Problem":
        """Returns the same graph on another cluster, with the same cost tables."""
        other = Problem(self.graph, topology, self._precision)
        other.chains = self.chains
        return other

    def split(
        self,
        config: ParallelConfig,
        stage_nodes: StageNodeNames,
        cuts: Sequence[int],
        recompute: Sequence[Rung],
        pod_per_node: bool = False,
        op_order: Sequence[int] = (),
        slack: tuple[int, ...] = (),
    ) -> Split:
        """Returns the split with the given choices, for a plan that no search made.

        `cuts` are the indices of the ops that begin each chunk but the first.
        """
        chain = self.chains.of(config.sharing)
        chain = chain.reordered(op_order) if op_order else chain
        machines = tuple(tuple((self._named[name], ranks) for name, ranks in stage) for stage in stage_nodes)
        mapping = DeviceMapping(self.cluster, machines, config.dims, pod_per_node)
        stage_sizes = [sum(ranks for _, ranks in stage) for stage in stage_nodes]
        if not mapping.has_room or stage_sizes != [config.dims.devices_per_stage] * config.dims.stages:
            raise ValueError("the nodes do not match the degrees, or the nodes lack the devices")
        return Split(Candidate(chain, config, mapping, slack), _positions(chain, cuts), list(recompute))

    def split_of(self, plan: Plan) -> Split:
        """Returns a plan as a split, costed on this graph and cluster."""
        stage_nodes = [Counter[str]() for _ in plan.stages]
        for rank, node in sorted((rank, pod.node) for pod in plan.pods for rank in pod.ranks):
            stage_nodes[plan.dims.position(rank).stage][node] += 1
        actions = [stage.actions for stage in plan.stages]
        split = self.split(
            ParallelConfig(
                plan.dims,
                plan.microbatches,
                plan.micro_batch_size,
                plan.schedule,
                plan.sharded,
                None,
                ExchangeRules.of_plan(plan.exchange),
                plan.division,
                plan.sequence,
                plan.context_exchange,
                plan.expert,
                plan.shards,
                plan.shard_level,
                plan.offload,
                plan.runs_graph,
                RecomputePins(plan.recompute_ops, plan.recompute_layers),
            ),
            [list(stage.items()) for stage in stage_nodes],
            [chunk.start for chunk in plan.chunks[1:]],
            [stage.recompute * stage.recompute_rung for stage in plan.stages],
            pod_per_node=len(plan.pods) < sum(map(len, stage_nodes)),
            op_order=plan.op_order,
            slack=() if plan.branched else slack_in(plan.schedule, actions),
        )
        if plan.branched:
            return branched_split(split, PassOrder.of_actions(actions))
        return replace(split, replica_sizes=plan.replica_sizes)

    @cached_property
    def _named(self) -> dict[str, CostedMachine]:
        return {machine.node.name: machine for machine in self.cluster.machines}


def _positions(chain: Chain, cuts: Sequence[int]) -> list[int]:
    if illegal := set(cuts).difference(chain.op_index.tolist()):
        raise ValueError(f"the graph cannot be cut before op {min(illegal)}")
    return [0, *np.searchsorted(chain.op_index, cuts).tolist(), chain.atoms]
