"""`ParallelConfig`, the first of the choices that make up a plan."""

from dataclasses import dataclass, field

from autostage.api.dims import ParallelDims
from autostage.api.documents.division import Division
from autostage.api.resources.job import Schedule
from autostage.placement.config.exchange_rules import RING, ExchangeRules
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.schedules.traits import ScheduleTraits

MAX_ACTIONS = 70_000
"""A plan lists every action, and must fit a ConfigMap."""


@dataclass(frozen=True, slots=True)
class ParallelConfig:
    """One way to parallelise a job: its degrees, micro-batches, schedule and memory savings."""

    dims: ParallelDims
    microbatches: int
    micro_batch_size: int
    schedule: Schedule
    sharded: bool
    recompute: bool | None
    """None leaves it to each stage."""
    exchange: ExchangeRules = RING
    division: Division = field(default_factory=Division, hash=False)
    """What the ranks must do so that passes of `micro_batch_size` compute the whole batch's loss."""

    @property
    def traits(self) -> ScheduleTraits:
        return SCHEDULE_TRAITS[self.schedule]

    @property
    def chunks(self) -> int:
        return self.dims.stages * self.traits.chunks_per_stage

    @property
    def actions(self) -> int:
        """The number of passes in one step, over all stages."""
        return self.chunks * self.microbatches * (3 if self.traits.splits_backward else 2)

    @property
    def runs_module(self) -> bool:
        """Whether the ranks run the user's own module, and not its graph."""
        return not (self.dims.splits_model or self.division.rewritten)

    @property
    def shards_blocks(self) -> bool:
        """Whether sharded weights are gathered one block at a time, and not for the whole step."""
        return self.sharded and self.runs_module

    @property
    def under_ddp(self) -> bool:
        return self.dims.replicas > 1 and not self.sharded and not self.traits.splits_backward
