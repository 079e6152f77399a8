"""What a job's earlier attempts have shown the cost model to have wrong."""

from pydantic import Field

from autostage.api.base import Contract

MAX_PACES = 200


class Pace(Contract):
    start: int
    """The first op that it holds for, in the traced order. It holds up to the next entry's."""
    factor: float
    """On these ops' estimated work."""


class Corrections(Contract):
    memory_factor: float = 1.0
    """Plans count their tensors this many times over. Each attempt that runs out of memory raises it."""
    paces: list[Pace] = Field(default_factory=list)
    """From the measured times of a pipeline's stages."""
