"""Builds one rank's `HierarchicalAllReduce` from the routes in the plan."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.api.errors import UserError
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.grad_sync.aggregators.client import AggregatorClient
from autostage.runtime.parallel.grad_sync.aggregators.protocol import (
    LINKING,
    AggregatorLinks,
    reduction_trees,
    replica_ranks,
)
from autostage.runtime.parallel.grad_sync.hierarchical import (
    GroupAllReduce,
    HierarchicalAllReduce,
    TopLevelReduce,
)
from autostage.runtime.parallel.grad_sync.levels import DomainGroup
from autostage.runtime.parallel.grad_sync.power_sgd import PowerSgdState
from autostage.runtime.user_code.frames import summary

_BUCKET_BYTES = 25 * 2**20
_PIECES_OVER_GLOO = 4
"""Of a bucket. Whole ones, from all of a rack's owners at once, overflow the queue of a slow uplink."""


@dataclass
class GradSync:
    """What one rank needs, beyond its `replica_group`, to exchange gradients as `plan.exchange` says."""

    hierarchical: HierarchicalAllReduce | None = None
    """Replaces the all-reduce over `replica_group`. None if this rank's stage uses that alone."""
    links: AggregatorLinks | None = None
    """Held even by a rank that sends nothing to an aggregator, so that its connections stay open."""
    power_sgd: PowerSgdState = field(default_factory=PowerSgdState)
    """Shared by the rank's DDP hooks and its checkpoints."""


def connect_grad_sync(parallel: ParallelContext, store: dist.Store, timeout: timedelta) -> GradSync:
    """Makes the groups and connections of the plan's routes. All ranks must call it."""
    plan, exchange, on_cpu = parallel.plan, parallel.plan.exchange, parallel.device.type == "cpu"
    bucket_bytes = exchange.bucket_bytes or _BUCKET_BYTES
    levels, top = _new_levels(parallel)
    links = _connect_aggregators(parallel, store, timeout) if exchange.aggregators else None
    if links and (trees := [tree for tree in reduction_trees(plan) if parallel.rank in tree.parents]):
        top = AggregatorClient(links, trees, parallel.rank, bucket_bytes)
    if not levels and top is None:
        return GradSync(links=links)
    via_host = bool(exchange.routes[parallel.stage].trees)
    pieces = _PIECES_OVER_GLOO if on_cpu and not via_host else 1
    hierarchical = HierarchicalAllReduce(levels, top, via_host, bucket_bytes // pieces, parallel.device)
    # NCCL connects each pair of an all-to-all on first use. Aggregators expect only real gradients.
    if not on_cpu and not exchange.aggregators:
        hierarchical.sum_now([torch.zeros(plan.replicas, device=parallel.device)])
    return GradSync(hierarchical, links)


def _new_levels(parallel: ParallelContext) -> tuple[list[DomainGroup], TopLevelReduce | None]:
    """Returns this rank's levels, lowest first, and the all-reduce above them if it takes part in one."""
    own_levels, top = [], None
    for stage, routes in enumerate(parallel.plan.exchange.routes):
        levels, teams = routes.levels(parallel.dims.replicas)
        for level in levels:
            up = _new_group(parallel, stage, level.domains)
            down = _new_group(parallel, stage, level.domains) if parallel.device.type == "cpu" else up
            if up is not None and down is not None:
                own_levels.append(DomainGroup(up, down, level.width))
        if levels and not routes.trees and (team := _new_group(parallel, stage, teams)) is not None:
            top = GroupAllReduce(team)
    return own_levels, top


def _new_group(
    parallel: ParallelContext, stage: int, partition: Iterable[list[int]]
) -> dist.ProcessGroup | None:
    """Makes groups of a stage's ranks from lists of replicas. Returns this rank's, if it is in one."""
    by_replica = replica_ranks(parallel.dims, stage)
    groups = [[ranks[replica] for replica in replicas] for replicas in partition for ranks in by_replica]
    group = parallel.new_group(groups)
    return group if any(parallel.rank in ranks for ranks in groups) else None


def _connect_aggregators(parallel: ParallelContext, store: dist.Store, timeout: timedelta) -> AggregatorLinks:
    store.set(LINKING, "")
    try:
        return AggregatorLinks(parallel.plan, parallel.rank, store, timeout)
    except RuntimeError as error:
        raise UserError(f"the aggregators cannot be reached: {summary(error)}", AGGREGATOR_LOST) from None
