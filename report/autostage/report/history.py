"""A run's losses and step times, read from a file that may be huge, damaged or still growing."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isfinite, nan
from statistics import median

from pydantic import BaseModel, Field, ValidationError

_RECENT_STEPS = 20


class _Record(BaseModel):
    step: int = Field(ge=0, lt=2**63)
    loss: float | None
    seconds: float = nan
    eval_loss: float | None = None


@dataclass
class History:
    """The losses and the recent step time in a run's metrics.jsonl."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    """The loss at each of `steps`. It may be infinite or NaN."""
    evaluations: list[tuple[int, float]] = field(default_factory=list)
    step_seconds: float | None = None
    """The median time of the last steps."""
    unread_lines: int = 0

    @classmethod
    def of_losses(cls, losses: list[tuple[int, float]]) -> "History":
        return cls(array("q", (step for step, _ in losses)), array("d", (loss for _, loss in losses)))

    @classmethod
    def of_lines(cls, lines: Iterable[bytes]) -> "History":
        history, seconds = cls(), array("d")
        for line in lines:
            try:
                record = _Record.model_validate_json(line)
            except ValidationError:
                # A last line with no newline is still being written, or was when the run was killed.
                history.unread_lines += bool(line.strip()) and line.endswith(b"\n")
                continue
            history.steps.append(record.step)
            history.losses.append(nan if record.loss is None else record.loss)
            seconds.append(record.seconds)
            if record.eval_loss is not None and isfinite(record.eval_loss):
                history.evaluations.append((record.step, record.eval_loss))
        # The first step also warms up.
        recent = [value for value in seconds[1:][-_RECENT_STEPS:] if isfinite(value) and value > 0]
        history.step_seconds = median(recent) if recent else None
        return history
