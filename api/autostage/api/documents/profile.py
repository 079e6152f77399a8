"""The measured times of one model's ops on one kind of device."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from autostage.api.base import Contract, Versioned
from autostage.api.documents.graph import MAX_OPS, Text
from autostage.api.resources.job import Precision

Seconds = Annotated[float, Field(ge=0, le=1e6)]


class Timing(Contract):
    """The measured times of one class of ops, at a few micro-batch sizes."""

    samples: Annotated[list[Annotated[int, Field(ge=1, le=2**31)]], Field(min_length=1, max_length=64)]
    """The micro-batch sizes, in rising order."""
    forward_seconds: list[Seconds]
    backward_seconds: list[Seconds]

    @model_validator(mode="after")
    def _check_points(self) -> Self:
        if not len(self.samples) == len(self.forward_seconds) == len(self.backward_seconds):
            raise ValueError("each size needs one forward and one backward time")
        if self.samples != sorted(set(self.samples)):
            raise ValueError("the sizes do not rise")
        return self


class Profile(Versioned):
    """Measured op times, which the planner uses in place of its estimates."""

    fingerprint: Text
    """The fingerprint of the `Graph` that was measured."""
    digest: Text = ""
    """A digest of what the fingerprint leaves out, such as the batch's shapes. A stored profile is reused
    only if it matches."""
    device: Text
    """The GPU's product, or `cpu`."""
    cores: Annotated[float, Field(ge=0)] = 0
    """The cores of one CPU device."""
    precision: Precision
    timings: Annotated[dict[int, Timing], Field(max_length=MAX_OPS)]
    """By `Op.timing`. A class that was too slow or too large to measure, or that failed, is left out."""
    update_seconds_per_byte: Seconds | None = None
    """The time of the optimizer's step, for each byte of parameters."""
    on_more_cores: "Profile | None" = None
    """A second profile of the same machine, with its cores divided between the job's fewest CPU devices."""
