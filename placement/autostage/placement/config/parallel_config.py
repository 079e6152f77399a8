"""`ParallelConfig`, the first of the choices that make up a plan."""

from dataclasses import dataclass, field
from typing import NamedTuple

from autostage.api.dims import ParallelDims
from autostage.api.documents.division import Division
from autostage.api.resources.job import ContextExchange, RecomputedOps, Schedule, ShardLevel
from autostage.placement.config.exchange_rules import RING, ExchangeRules
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.schedules.traits import ScheduleTraits

MAX_ACTIONS = 70_000
"""A plan lists every action, and must fit a ConfigMap."""


class OpSharing(NamedTuple):
    """The choices that decide how much of each op one rank runs."""

    tensor: int = 1
    sequence: bool = False
    context: int = 1
    context_exchange: ContextExchange = "all-to-all"
    expert: int = 1


class RecomputePins(NamedTuple):
    """What a job says that its stages recompute. Without either, it is all that frees memory."""

    ops: RecomputedOps | None = None
    layers: float | None = None


_NO_PINS = RecomputePins()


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
    sequence: bool = False
    context_exchange: ContextExchange = "all-to-all"
    expert: int = 1
    shards: int | None = None
    shard_level: ShardLevel = "optimizer"
    offload: bool = False
    runs_graph: bool = False
    """This and the six before are as in `Plan`."""
    recompute_pins: RecomputePins = _NO_PINS

    @property
    def sharing(self) -> OpSharing:
        return OpSharing(
            self.dims.tensor, self.sequence, self.dims.context, self.context_exchange, self.expert
        )

    @property
    def shard_ranks(self) -> int:
        """How many ranks share one copy of the weights."""
        return (self.shards or self.dims.replicas) * self.dims.context if self.sharded else 1

    @property
    def expert_shard_ranks(self) -> int:
        """How many ranks share one copy of the experts that each of them runs."""
        return max(self.shard_ranks // self.expert, 1)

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
        return not (self.dims.splits_model or self.division.rewritten or self.runs_graph)

    @property
    def shards_blocks(self) -> bool:
        """Whether sharded weights are the module's, which FSDP gathers one block at a time."""
        return self.sharded and self.runs_module

    @property
    def under_ddp(self) -> bool:
        return self.dims.gradient_ranks > 1 and not self.sharded and not self.traits.splits_backward
