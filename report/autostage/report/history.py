"""A run's values and step times, read from a file that may be huge, damaged or still growing."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isfinite, nan
from statistics import median
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

MOST_NAMES = 64
_RECENT_STEPS = 20


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow")

    step: int = Field(ge=0, lt=2**63)
    loss: float | None
    seconds: float = nan


class BestValue(BaseModel):
    """The best evaluation of a run, by one of its values."""

    metric: str
    mode: Literal["min", "max"]
    step: int
    value: float


@dataclass
class Series:
    """One value at some of a run's steps."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def at(self, step: int) -> float:
        return self.values[self.steps.index(step)]


@dataclass
class History:
    """The values and the recent step time in a run's metrics.jsonl."""

    loss: Series = field(default_factory=Series)
    """It may be infinite or NaN."""
    values: dict[str, Series] = field(default_factory=dict)
    """The other finite numbers, by name. Steps and evaluations each have `MOST_NAMES` at most."""
    has_more_names: bool = False
    best: BestValue | None = None
    step_seconds: float | None = None
    """The median time of the last steps."""
    unread_lines: int = 0

    @property
    def span(self) -> tuple[int, int]:
        return min(self.loss.steps), max(self.loss.steps)

    @classmethod
    def of_losses(cls, losses: list[tuple[int, float]]) -> "History":
        return cls(Series(array("q", (step for step, _ in losses)), array("d", (loss for _, loss in losses))))

    @classmethod
    def of_lines(cls, lines: Iterable[bytes]) -> "History":
        history, seconds, room = cls(), array("d"), {True: MOST_NAMES, False: MOST_NAMES}
        for line in lines:
            try:
                record = _Record.model_validate_json(line)
            except ValidationError:
                # A last line with no newline is still being written, or was when the run was killed.
                history.unread_lines += bool(line.strip()) and line.endswith(b"\n")
                continue
            history.loss.steps.append(step := record.step)
            history.loss.values.append(nan if record.loss is None else record.loss)
            seconds.append(record.seconds)
            for name, value in (record.model_extra or {}).items():
                if not (
                    isfinite(value) if type(value) is float else type(value) is int and abs(value) < 2**63
                ):
                    continue
                if (series := history.values.get(name)) is None:
                    if not room[name.startswith("eval_")] and name != "eval_loss":
                        history.has_more_names = True
                        continue
                    room[name.startswith("eval_")] -= name != "eval_loss"
                    series = history.values[name] = Series()
                series.steps.append(step)
                series.values.append(value)
        # The first step also warms up.
        recent = [value for value in seconds[1:][-_RECENT_STEPS:] if isfinite(value) and value > 0]
        history.step_seconds = median(recent) if recent else None
        return history

    def find_best(self, kept: BestValue | None, since_step: int) -> None:
        """Sets `best` to `kept` or a better evaluation from that step on; without it, to the lowest loss."""
        metric, mode = (kept.metric, kept.mode) if kept else ("eval_loss", "min")
        series = self.values.get(metric, Series())
        found = [(kept.step, kept.value)] if kept else []
        found += (
            one for one in zip(series.steps, series.values, strict=True) if not kept or one[0] >= since_step
        )
        if found:
            step, value = (min if mode == "min" else max)(found, key=lambda one: one[1])
            self.best = BestValue(metric=metric, mode=mode, step=step, value=value)
