"""How to divide a batch between micro-batches and replicas without changing the loss or its gradients."""

from typing import Annotated

from pydantic import Field

from autostage.api.base import Contract


class Division(Contract):
    """What ranks must do for passes over parts of a batch to equal one pass over all of it.

    The tracer puts it in the graph, and a plan that divides the batch passes it on to the ranks.
    """

    power: Annotated[float, Field(ge=-16, le=16)] = 0
    """A part's loss is multiplied by (batch size / its size) to this power: 0 for a mean, 1 for a sum."""
    rewritten: bool = False
    """The ranks must run the graph with factors and exchanges inserted, and not the user's module."""
    over_replicas: bool = False
    """Although the loss couples samples, replicas can share the batch if each takes its part in one pass."""
    exchanges: bool = False
    """The replicas exchange values during that pass."""
    syncs_norms: bool = False
    """The exchanged values include BatchNorm's statistics."""
    has_means: bool = False
    """A model without a graph takes means over labels, so the batch's labels must be counted first."""
    plain_means: Annotated[list[int], Field(max_length=1000)] = []
    """In a model without a graph, the call sites that take a mean for each sample. These need no weights."""
