"""Weights the masked means of a model that runs whole by their share of the batch's labels.

Both ways take this replica's micro-batches' counts, for losses that are then multiplied by `weight`.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.division.exchange.lockstep import cannot_divide
from autostage.runtime.division.exchange.mean_sites import mismatch
from autostage.runtime.model.masked_means import MeanCall, MeanTerms
from autostage.runtime.parallel.chunks.label_counts import count_vector
from autostage.runtime.timing.clock import Activity


def weights_by_place(
    counts: list[Sequence[torch.Tensor | float]], parallel: ParallelContext, weight: float, has_guards: bool
) -> list[MeanTerms | None]:
    """With a graph, whose passes all take the same means. None where the loss is right already."""
    own = torch.stack([count_vector(row) for row in counts])
    totals, passes = own.sum(0), len(counts) * parallel.plan.replicas / weight
    if parallel.plan.replicas > 1:
        with parallel.clock.doing(Activity.IDLE):
            dist.all_reduce(totals, group=parallel.host_group)
    if not has_guards and ((own * passes == totals) | totals.isnan()).all():
        return [None] * len(counts)

    def weigh(call: MeanCall) -> float | None:
        total = totals[call.place]
        return None if total.isnan() else passes * float(call.guard.reciprocal(total))

    return [MeanTerms(weigh) for _ in counts]


def weights_by_site(
    calls: list[list[MeanCall]], parallel: ParallelContext, weight: float, plain: Collection[int]
) -> list[MeanTerms]:
    own = [[replace(call, count=call.count.cpu()) for call in one if call.site not in plain] for one in calls]
    by_replica: list[Any] = [own] * parallel.plan.replicas
    if parallel.plan.replicas > 1:
        with parallel.clock.doing(Activity.IDLE):
            dist.all_gather_object(by_replica, own, group=parallel.host_group)
    passes = [one for replica in by_replica for one in replica]
    if cause := mismatch(passes, plain):
        raise cannot_divide(cause)
    totals: dict[Any, float] = defaultdict(float)
    for call in (call for one in passes for call in one):
        totals[call.key] += float(call.count)

    def weigh(call: MeanCall) -> float | None:
        whole = totals.get(call.key)
        return None if whole is None else len(passes) / weight * float(call.guard.reciprocal(whole))

    return [MeanTerms(weigh, by_site=True) for _ in own]
