"""Builds one rank's `Summation` from the routes in the plan."""

from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from autostage.api.documents.reports import AGGREGATOR_LOST
from autostage.api.errors import UserError
from autostage.runtime.distributed.lanes import LINKING, Links, lanes_of
from autostage.runtime.distributed.mesh import Groups
from autostage.runtime.distributed.summation import Across, AllReduce, Summation
from autostage.runtime.distributed.tiers import Tier
from autostage.runtime.parallel.grad_sync.via_aggregators import ViaAggregators
from autostage.runtime.user_code.frames import summary

_BUCKET_BYTES = 25 * 2**20
_PIECES_OVER_GLOO = 4
"""Of a bucket. Whole ones, from all of a rack's owners at once, overflow the queue of a slow uplink."""


def summation_for(groups: Groups, store: dist.Store, timeout: timedelta) -> Summation | None:
    """All ranks must call it. None if this rank's stage uses the library's all-reduce alone."""
    plan, exchange = groups.plan, groups.plan.exchange
    bucket_bytes = exchange.bucket_bytes or _BUCKET_BYTES
    tiers: list[Tier] = []
    across: Across | None = None

    def own_group(stage: int, partition: Iterable[list[int]]) -> dist.ProcessGroup | None:
        rows = [
            [plan.dims.rank(stage, r, shard) for r in row]
            for row in partition
            for shard in range(plan.tensor)
        ]
        group = groups.own(rows)
        return group if any(groups.rank in row for row in rows) else None

    for stage, routes in enumerate(exchange.routes):
        levels, teams = routes.levels(plan.replicas)
        for level in levels:
            up = own_group(stage, level.domains)
            down = own_group(stage, level.domains) if groups.device.type == "cpu" else up
            if up is not None and down is not None:
                tiers.append(Tier(up, down, level.width))
        if levels and not routes.trees and (team := own_group(stage, teams)) is not None:
            across = AllReduce(team)
    if exchange.aggregators:
        store.set(LINKING, "")
        try:
            groups.aggregation = links = Links(plan, groups.rank, store, timeout)
        except RuntimeError as error:
            raise UserError(f"the aggregators cannot be reached: {summary(error)}", AGGREGATOR_LOST) from None
        if lanes := [lane for lane in lanes_of(plan) if groups.rank in lane.parents]:
            across = ViaAggregators(links, lanes, groups.rank, bucket_bytes)
    if not tiers and across is None:
        return None
    via_host = bool(exchange.routes[groups.stage].trees)
    pieces = _PIECES_OVER_GLOO if groups.device.type == "cpu" and not via_host else 1
    return Summation(tiers, across, via_host, bucket_bytes // pieces, groups.device)
