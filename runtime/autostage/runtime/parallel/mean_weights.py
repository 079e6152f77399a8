"""Weights the masked means of a model that runs whole by their share of the batch's labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from autostage.runtime.masked_means import MeanTerms, reciprocal
from autostage.runtime.measuring.clock import Activity
from autostage.runtime.parallel.groups import Groups
from autostage.runtime.parallel.label_counts import count_vector


def weights_ahead(
    counts: list[Sequence[torch.Tensor | float]], groups: Groups, weight: float
) -> list[MeanTerms | None]:
    """From this replica's micro-batches' counts, for losses that are then multiplied by `weight`.

    None where the loss is right as it is.
    """
    own = torch.stack([count_vector(row) for row in counts])
    totals, passes = own.sum(0), len(counts) * groups.plan.replicas / weight
    if groups.plan.replicas > 1:
        with groups.clock.doing(Activity.IDLE):
            dist.all_reduce(totals, group=groups.host)
    if (own * passes == totals).all():
        return [None] * len(counts)
    rows = (own * passes * reciprocal(totals)).tolist()
    return [MeanTerms(lambda index, _, row=row: row[index]) for row in rows]  # type: ignore[misc]


@contextmanager
def weights_on_the_way(groups: Groups) -> Iterator[MeanTerms]:
    """For one pass on each replica, which can ask the others for their counts as it gets to each mean."""

    def exchange(count: float, active: bool) -> list[float]:
        totals = torch.tensor([count, active], dtype=torch.float64)
        with groups.clock.doing(Activity.IDLE):
            dist.all_reduce(totals, group=groups.host)
        return totals.tolist()

    def weigh(_index: int, count: torch.Tensor) -> float:
        return float(count) * groups.plan.replicas / (exchange(float(count), True)[0] or 1.0)

    yield MeanTerms(weigh)
    # A replica may skip a mean, as when it has no labels for it.
    while exchange(0.0, False)[1]:
        pass
