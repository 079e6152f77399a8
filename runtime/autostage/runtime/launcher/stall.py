"""Notices that a pod makes no progress. The watchdog cannot, with a single rank or when all are frozen."""

import time

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings

_USUAL_SECONDS, _SLOW_STEPS = 1800, 20
_START_FACTOR = 4
"""Before the first step a job may download and build a large model."""
_LONGEST_POLL_SECONDS = 2.0
"""More time between two polls means that the launcher itself was paused."""


class StillWorking:
    """A rank's message that it makes progress outside a step, such as loading or evaluating."""


class StallDetector:
    """Raises `Stalled` after too long without a message. Unless set, the limit grows with the step time."""

    def __init__(self, settings: TrainingSettings) -> None:
        self._configured_seconds = settings.stall_timeout_seconds
        # The watchdog names the stuck rank, so it goes first.
        self._usual_seconds: float = max(_USUAL_SECONDS, 2 * settings.peer_timeout_seconds)
        self._limit_seconds: float = max(
            self._configured_seconds or _START_FACTOR * self._usual_seconds, settings.peer_timeout_seconds
        )
        self._stalled_seconds, self._polled_at = 0.0, time.monotonic()

    def moved(self, step_seconds: float = 0) -> None:
        self._stalled_seconds = 0
        if step_seconds:
            self._usual_seconds = max(self._usual_seconds, _SLOW_STEPS * step_seconds)
            self._limit_seconds = self._configured_seconds or self._usual_seconds

    def check(self) -> None:
        before, self._polled_at = self._polled_at, time.monotonic()
        self._stalled_seconds += min(self._polled_at - before, _LONGEST_POLL_SECONDS)
        if self._stalled_seconds > self._limit_seconds:
            raise UserError(
                f"training made no progress for {self._limit_seconds:.0f} s; look for a hang in the data or "
                "the model, or raise training.stallTimeoutSeconds if it is only slow",
                "Stalled",
            )
