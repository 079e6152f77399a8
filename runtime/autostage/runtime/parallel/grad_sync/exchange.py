"""Builds one rank's `HierarchicalAllReduce` from the routes in the plan."""

from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.api.errors import UserError
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.parallel.grad_sync.aggregators.client import AggregatorClient
from autostage.runtime.parallel.grad_sync.aggregators.protocol import (
    LINKING,
    AggregatorLinks,
    reduction_trees,
)
from autostage.runtime.parallel.grad_sync.hierarchical import (
    GroupAllReduce,
    HierarchicalAllReduce,
    TopLevelReduce,
)
from autostage.runtime.parallel.grad_sync.levels import ReductionLevel
from autostage.runtime.user_code.frames import summary

_BUCKET_BYTES = 25 * 2**20
_PIECES_OVER_GLOO = 4
"""Of a bucket. Whole ones, from all of a rack's owners at once, overflow the queue of a slow uplink."""


def summation_for(
    parallel: ParallelContext, store: dist.Store, timeout: timedelta
) -> HierarchicalAllReduce | None:
    """All ranks must call it. None if this rank's stage uses the library's all-reduce alone."""
    plan, exchange = parallel.plan, parallel.plan.exchange
    bucket_bytes = exchange.bucket_bytes or _BUCKET_BYTES
    tiers: list[ReductionLevel] = []
    across: TopLevelReduce | None = None

    def own_group(stage: int, partition: Iterable[list[int]]) -> dist.ProcessGroup | None:
        rows = [
            [plan.dims.rank(stage, r, shard) for r in row]
            for row in partition
            for shard in range(plan.tensor)
        ]
        group = parallel.new_group(rows)
        return group if any(parallel.rank in row for row in rows) else None

    for stage, routes in enumerate(exchange.routes):
        levels, teams = routes.levels(plan.replicas)
        for level in levels:
            up = own_group(stage, level.domains)
            down = own_group(stage, level.domains) if parallel.device.type == "cpu" else up
            if up is not None and down is not None:
                tiers.append(ReductionLevel(up, down, level.width))
        if levels and not routes.trees and (team := own_group(stage, teams)) is not None:
            across = GroupAllReduce(team)
    if exchange.aggregators:
        store.set(LINKING, "")
        try:
            parallel.aggregation = links = AggregatorLinks(plan, parallel.rank, store, timeout)
        except RuntimeError as error:
            raise UserError(f"the aggregators cannot be reached: {summary(error)}", AGGREGATOR_LOST) from None
        if lanes := [lane for lane in reduction_trees(plan) if parallel.rank in lane.parents]:
            across = AggregatorClient(links, lanes, parallel.rank, bucket_bytes)
    if not tiers and across is None:
        return None
    via_host = bool(exchange.routes[parallel.stage].trees)
    pieces = _PIECES_OVER_GLOO if parallel.device.type == "cpu" and not via_host else 1
    return HierarchicalAllReduce(tiers, across, via_host, bucket_bytes // pieces, parallel.device)
