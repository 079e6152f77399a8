"""What it takes for passes over the parts of a batch to compute what one pass over all of it would."""

from typing import Annotated

from pydantic import Field

from autostage.api.base import Contract


class Division(Contract):
    """The tracer finds it, and a plan that divides the batch hands it to the ranks."""

    power: Annotated[float, Field(ge=-16, le=16)] = 0
    """A part's loss is multiplied by (batch size / its size) to this power: 0 for a mean, 1 for a sum."""
    rewritten: bool = False
    """The ranks must run the graph, with factors and exchanges put in, and not the user's module."""
    over_replicas: bool = False
    """Though its samples are coupled, replicas can share the batch, each in one pass."""
    exchanges: bool = False
    """They exchange values during that pass."""
    syncs_norms: bool = False
    """Those include BatchNorm's statistics."""
    has_means: bool = False
    """A model without a graph takes means over labels, which micro-batches must count ahead."""
    plain_means: Annotated[list[int], Field(max_length=1000)] = []
    """In a model without a graph, the call sites that take a mean for each sample. These need no weights."""
