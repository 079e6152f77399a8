"""The usual time that each stage of a pipeline computes in a step, for the operator to judge the plan by."""

from collections import deque
from collections.abc import Sequence
from statistics import median

from autostage.api.reports import MAX_STAGES
from autostage.runtime.parallel.busy_time import BusyTime
from autostage.runtime.parallel.groups import Groups

_FEWEST_STEPS, _MOST_STEPS = 7, 15


class StageTimes:
    def __init__(self, groups: Groups, busy: BusyTime) -> None:
        self._groups, self._busy = groups, busy
        self._steps: deque[Sequence[float]] = deque(maxlen=_MOST_STEPS)

    def own_terms(self) -> list[float]:
        """Summed over all ranks, these are each stage's mean seconds."""
        plan, seconds = self._groups.plan, self._busy.take_seconds()
        stages = len(plan.stages) if 1 < len(plan.stages) <= MAX_STAGES else 0
        return [seconds / (plan.replicas * plan.tensor) * (s == self._groups.stage) for s in range(stages)]

    def add(self, sums: Sequence[float]) -> None:
        self._steps.append(sums)

    @property
    def usual(self) -> list[float]:
        if len(self._steps) < _FEWEST_STEPS:
            return []
        return [float(f"{median(seconds):.3g}") for seconds in zip(*self._steps, strict=True)]
