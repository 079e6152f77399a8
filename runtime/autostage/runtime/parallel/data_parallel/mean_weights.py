"""Weights each masked mean in the loss by its micro-batch's share of the whole batch's labels.

Both functions take the label counts of this replica's micro-batches. `weight` is the factor by which the
caller multiplies the loss afterwards.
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
    """Weights the means of a model with a graph, which come in the same order in every pass.

    It returns None for each micro-batch if the counts are all equal, so that no weighting is needed.
    """
    own = torch.stack([count_vector(row) for row in counts])
    totals, passes = own.sum(0), len(counts) * parallel.dims.replicas / weight
    if parallel.dims.replicas > 1:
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
    """Weights the means of a model without a graph, which are matched by the code that calls them."""
    own = [[replace(call, count=call.count.cpu()) for call in one if call.site not in plain] for one in calls]
    by_replica: list[Any] = [own] * parallel.dims.replicas
    if parallel.dims.replicas > 1:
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
