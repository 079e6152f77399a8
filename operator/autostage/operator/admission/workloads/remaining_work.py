"""Estimates how much work a job has left, from its manifest and its pods' reports. A tenant can falsify both.

A job that looks short gets ahead of others, so it is held to its predicted end. One that runs past that stays
overdue. This is in memory only: a restarted operator believes one more prediction of each job.
"""

import math

from autostage.operator.core.job import Job
from autostage.operator.planning.scaling_curve import SHORTEST_STEP_SECONDS
from autostage.operator.scheduler.snapshot import CAUTION, PROMISE_SECONDS

_FASTEST_PACE, _SLOWEST_PACE = 0.1, 1e6
"""Bounds on the measured step time over the predicted one."""
_UNKNOWN_STEPS = 2**20
"""For a job with epochs, until it is traced. It must not look short."""
_GRACE_SECONDS = 60
_START_SECONDS = 120
"""Allowed for a job's first start, and for each one that the operator causes."""


class RemainingWork:
    """One job's remaining steps, counted at the predicted step time, to carry over to other sizes."""

    def __init__(self) -> None:
        self.overdue = False
        """It has held its devices for longer than it once was predicted to."""
        self._step, self._step_time, self._pace = 0.0, -math.inf, 1.0
        self._promised_steps = math.inf
        self._held: tuple[int, float] | None = None
        """The attempt that held devices in the last cycle, and the time of that cycle."""
        self._interruptions = 0

    def steps(self, job: Job, now: float) -> float:
        """Returns the steps left, scaled by measured over predicted step time. Call it in every cycle."""
        total = job.spec.training.steps or job.status.steps or _UNKNOWN_STEPS
        if (plan := job.status.plan) is None:
            return total
        step_seconds = max(plan.step_seconds, SHORTEST_STEP_SECONDS)
        self._read_progress(job, now, step_seconds, plan.devices)
        steps = max(total - self._step, 1) * self._pace
        self._hold_to_promise(job, now, step_seconds, steps)
        return steps

    def _read_progress(self, job: Job, now: float, step_seconds: float, devices: int) -> None:
        """Believes no more steps than the job could have made since the last one that was believed."""
        if (progress := job.status.progress) is None:
            return
        if self._step_time == -math.inf:
            self._step, self._step_time = progress.first_step or 0, job.created.timestamp()
            step_seconds_then = step_seconds * devices / job.spec.max_devices  # It may have been larger.
        else:
            step_seconds_then = step_seconds
        possible = self._step + 1 + max(now - self._step_time, 0) / (_FASTEST_PACE * step_seconds_then)
        if progress.step > possible:
            self._pace = max(self._pace, 1)
            return
        if progress.step != self._step:
            self._step, self._step_time = progress.step, now
        if progress.step_seconds and progress.attempt == job.status.attempt:
            self._pace = min(max(progress.step_seconds / step_seconds, _FASTEST_PACE), _SLOWEST_PACE)

    def _hold_to_promise(self, job: Job, now: float, step_seconds: float, steps: float) -> None:
        """Counts down the steps the job was predicted to need, and marks it overdue when they run out."""
        status, before = job.status, self._held
        self._held = (status.attempt, now) if status.holds("Admitted") else None
        if self._held is None:
            return
        if before and before[0] == status.attempt:
            self._promised_steps -= (now - before[1]) / step_seconds
        interruptions = status.scheduling.resizes + status.scheduling.preemptions
        if interruptions > self._interruptions:
            self._interruptions = interruptions
            self._promised_steps += _START_SECONDS / step_seconds
        if steps * step_seconds <= PROMISE_SECONDS:
            spare_seconds = _GRACE_SECONDS + (0 if status.scheduling.training_since else _START_SECONDS)
            self._promised_steps = min(self._promised_steps, CAUTION * steps + spare_seconds / step_seconds)
        self.overdue |= self._promised_steps < 0
