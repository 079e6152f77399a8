"""What a tracker is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from autostage.api.base import Contract
from autostage.runtime.trackers.folder import TrackerFolder


class TrackedJob(Contract):
    """A job as trackers see it."""

    name: str
    settings: dict[str, Any]
    """Parts of the spec, without secrets."""
    digest: str
    """Two jobs with the same digest compute the same steps."""
    root: Path | None
    """The output folder."""


class StepValues(NamedTuple):
    """A step's finite values, by their names in metrics.jsonl."""

    step: int
    time: float
    values: dict[str, float]


class NoDestination(Exception):
    """The job keeps no output, and the variable in the message names no other place."""


@dataclass(frozen=True)
class TrackerSetup:
    """All that a tracker needs to open its run."""

    job: TrackedJob
    resumed_step: int
    """The step of the checkpoint that this attempt goes on from, or 0."""
    folder: TrackerFolder
    say: Callable[[str], None]

    def is_contradicted(self, held_step: int) -> bool:
        """Whether a run that holds this step has steps that the job, since changed, will compute otherwise.

        A server cannot take steps back, so such a job needs a new run there.
        """
        record = self.folder.record
        return held_step > self.resumed_step and (record is None or record.job_digest != self.job.digest)


class Tracker(ABC):
    """One run in an experiment tracker. The constructor opens it, or goes on with that of an earlier attempt.

    A tracker is given every step from the first, and leaves out those that it holds. It may block or raise:
    after an error a new one is made, which again gets every step.
    """

    @abstractmethod
    def __init__(self, setup: TrackerSetup) -> None: ...

    @abstractmethod
    def write(self, steps: Sequence[StepValues]) -> None: ...

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Ends the run. `finished` is false if the attempt failed or was stopped."""
