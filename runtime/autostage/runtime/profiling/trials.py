"""Spends a time budget on repeated trials, the most important first."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from autostage.api.documents.profile import Timing

_MAX_ROUNDS = 7
_MIN_ROUNDS = 3
"""The budget is planned for this many rounds, of which the first only warms up."""
_SLOW_FACTOR = 3
_LINEAR_SECONDS = 0.05
"""Past this, time grows in step with work, so the budget is better spent on repeats than on larger sizes."""


@dataclass
class TimingTarget:
    """One thing to time at several micro-batch sizes: a class of ops, or a whole model."""

    key: int
    run: Callable[[int], tuple[float, float]]
    """Forward and backward seconds for a number of samples."""
    guesses: dict[int, float]
    """Rough seconds for one run, at each size that fits in memory, in rising order."""


@dataclass
class _Point:
    """One target at one size, with its measured runs."""

    target: TimingTarget
    size: int
    expected_seconds: float
    trials: list[tuple[float, float]] = field(default_factory=list)
    """Forward and backward seconds of each run. The first also loads kernels and faults pages in."""

    def attempt(self) -> bool:
        try:
            self.trials.append(self.target.run(self.size))
        except Exception:  # Made-up values need not suit every op; the roofline stands in for it.
            return False
        return True


def run_trials(targets: Sequence[TimingTarget], budget_seconds: float) -> dict[int, Timing]:
    """Times the targets within the budget, and returns their timings by key.

    Each round visits every target once. So a slow moment of the machine spoils one trial of many targets, not
    all trials of one, and an op's code is out of the cache, as it is in a model.
    """
    deadline = time.perf_counter() + budget_seconds
    points = _first_round(targets, budget_seconds)
    for _ in range(_MAX_ROUNDS - 1):
        for point in points:
            if time.perf_counter() + point.expected_seconds < deadline:
                point.attempt()
    measured: dict[int, list[_Point]] = defaultdict(list)
    for point in points:
        if len(point.trials) > 1:
            measured[point.target.key].append(point)
    return {key: _timing(own) for key, own in measured.items()}


def _first_round(targets: Sequence[TimingTarget], budget_seconds: float) -> list[_Point]:
    """Warms up what the budget can pay for. Every target gets its smallest size before any gets its next."""
    points, spare = [], budget_seconds / _MIN_ROUNDS
    deadline = time.perf_counter() + budget_seconds - spare
    pending = [(target, list(target.guesses), 1.0) for target in targets if target.guesses]
    while pending:
        target, (size, *larger), slowness = pending.pop(0)
        point = _Point(target, size, target.guesses[size] * slowness)
        if point.expected_seconds > min(spare, deadline - time.perf_counter()) or not point.attempt():
            continue
        # Only a second run tells a slow op from a slow start.
        if _SLOW_FACTOR * point.expected_seconds < sum(point.trials[0]) < deadline - time.perf_counter():
            point.attempt()
        seconds = sum(point.trials[-1])
        if seconds > _SLOW_FACTOR * point.expected_seconds:
            point.expected_seconds, slowness = seconds, seconds / target.guesses[size]
        points.append(point)
        spare -= point.expected_seconds
        if larger and point.expected_seconds < _LINEAR_SECONDS:
            pending.append((target, larger, slowness))
    return points


def _timing(points: list[_Point]) -> Timing:
    forward, backward = (
        [max(median(trial[direction] for trial in point.trials[1:]), 0.0) for point in points]
        for direction in (0, 1)
    )
    return Timing(samples=[p.size for p in points], forward_seconds=forward, backward_seconds=backward)
