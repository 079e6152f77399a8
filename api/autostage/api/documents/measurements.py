"""Where the time and memory of a running job went, over its latest steps."""

from typing import Annotated, NamedTuple

from pydantic import Field

from autostage.api.base import Contract, Versioned
from autostage.api.encoding.packing import pack, unpack
from autostage.api.errors import UserError

MAX_PACKED_BYTES = 120_000  # the room in the report ConfigMap beside the largest graph

Seconds = Annotated[float, Field(ge=0)]

DATA, UPDATE, COMMUNICATION = "data", "update", "communication"


class Span(NamedTuple):
    """One interval of a timeline, in seconds from the step's start."""

    label: str
    """An `Action`, or `DATA`, `UPDATE` or `COMMUNICATION`. Only the last may lie within another span."""
    start: Seconds
    stop: Seconds


class StageMeasurement(Contract):
    """How one stage spends a step, as means over steps and ranks. The five times add up to a step."""

    compute_seconds: Seconds
    communication_seconds: Seconds
    """Waiting for a collective, or for data that another stage has already made. Overlap is not counted."""
    idle_seconds: Seconds
    """Waiting for other ranks to compute or to load data."""
    data_wait_seconds: Seconds
    """Waiting for a batch, on the replica that waits longest in each step."""
    checkpoint_seconds: Seconds = 0
    """Waiting for checkpoints to be saved."""
    timeline: list[Span] = []
    """One recent step of the stage's first rank. It is left out where it would not fit a ConfigMap."""


class Measurements(Versioned):
    """The measured time, memory and losses of a running job."""

    fingerprint: str
    """The fingerprint of the plan's graph."""
    attempt: int
    step: int
    """The last step that was measured."""
    steps: Annotated[int, Field(ge=1)]
    """How many steps the means are taken over."""
    step_seconds: Annotated[float, Field(gt=0)]
    samples_per_second: Annotated[float, Field(ge=0)]
    peak_flops_ratio: Annotated[float, Field(ge=0)] | None = None
    """The model's FLOP/s over the devices' peak. A CPU's peak is that of a timed matrix product."""
    stages: Annotated[list[StageMeasurement], Field(min_length=1)]
    memory_bytes: list[Annotated[int, Field(ge=0)]]
    """For each rank, the peak so far: a GPU's tensors, or how much a CPU rank's process has grown."""
    losses: list[tuple[int, float]] = []
    """(step, loss) over the whole run, thinned to a few hundred."""

    def pack(self) -> str:
        """Returns compressed JSON, as text that fits a ConfigMap."""
        packed = pack(self.model_dump_json())
        if len(packed) > MAX_PACKED_BYTES:
            packed = pack(self.model_dump_json(exclude={"stages": {"__all__": {"timeline"}}}))
        return packed

    @classmethod
    def unpack(cls, packed: str) -> "Measurements":
        try:
            return cls.from_json(unpack(packed))
        except (ValueError, RecursionError) as error:
            raise UserError(f"the job's measurements cannot be read: {error!s:.500}") from error
