"""What defines a pipeline schedule."""

from collections.abc import Callable
from typing import NamedTuple

from autostage.placement.schedules.pass_order import Passes


class ScheduleTraits(NamedTuple):
    """A schedule's order of passes, and the facts about it that the search and the cost model need."""

    passes: Callable[[int, int, int, int], Passes]
    """Returns one stage's passes, from its index, the numbers of stages and of micro-batches, and its slack:
    the number of extra forward passes to begin with."""
    bubble: float
    """Idle time at best, relative to 1F1B's."""
    spare_microbatches: int
    """About how many are ready to run during a cut's transfers. At 0, the search may add slack."""
    can_shard: bool
    """The runtime can run it with sharded weights."""
    chunks_per_stage: int = 1
    splits_backward: bool = False
    """A backward pass has two halves: I for the inputs' gradients, and W for the weights'."""
    forwards_first: bool = False
    """All forward passes come before any backward pass, so every micro-batch is in flight at once."""
    typical_in_flight: float = 1.0
    """The micro-batches in flight on a typical stage, as a fraction of those on the first. For forecasts."""
