"""Notices that a pod's ranks stand still, which the watchdog cannot if there is one or all are frozen."""

import time

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings

_USUAL_SECONDS, _SLOW_STEPS = 1800, 20
_START_FACTOR = 4
"""Before the first step a job may download and build a large model."""
_LONGEST_LOOK_SECONDS = 2.0
"""More time between two looks means that the launcher itself was paused."""


class StillWorking:
    """From a rank that is working, but not on a step."""


class StallClock:
    def __init__(self, settings: TrainingSettings) -> None:
        self._set_seconds = settings.stall_timeout_seconds
        # The watchdog names the stuck rank, so it goes first.
        self._usual_seconds: float = max(_USUAL_SECONDS, 2 * settings.peer_timeout_seconds)
        self._limit_seconds: float = max(
            self._set_seconds or _START_FACTOR * self._usual_seconds, settings.peer_timeout_seconds
        )
        self._still_seconds, self._looked = 0.0, time.monotonic()

    def moved(self, step_seconds: float = 0) -> None:
        self._still_seconds = 0
        if step_seconds:
            self._usual_seconds = max(self._usual_seconds, _SLOW_STEPS * step_seconds)
            self._limit_seconds = self._set_seconds or self._usual_seconds

    def check(self) -> None:
        before, self._looked = self._looked, time.monotonic()
        self._still_seconds += min(self._looked - before, _LONGEST_LOOK_SECONDS)
        if self._still_seconds > self._limit_seconds:
            raise UserError(
                f"training made no progress for {self._limit_seconds:.0f} s; look for a hang in the data or "
                "the model, or raise training.stallTimeoutSeconds if it is only slow",
                "Stalled",
            )
