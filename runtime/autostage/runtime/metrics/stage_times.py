"""The usual time that each stage of a pipeline computes in a step, for the operator to judge the plan by."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median

from autostage.api.documents.reports import MAX_STAGES
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.timing.clock import Activity, Interval

_FEWEST_STEPS, _MOST_STEPS = 7, 15
_BUSY = Activity.COMPUTE, Activity.COMMUNICATION


class StageTimes:
    """The median busy time of each stage over the latest steps."""

    def __init__(self, parallel: ParallelContext) -> None:
        self._parallel = parallel
        self._steps: deque[Sequence[float]] = deque(maxlen=_MOST_STEPS)

    def own_terms(self, intervals: Iterable[Interval]) -> list[float]:
        """Returns terms whose sums over all ranks are each stage's mean seconds in passes and update."""
        plan = self._parallel.plan
        if not 1 < len(plan.stages) <= MAX_STAGES:
            return []
        seconds = sum(seconds for activity, label, seconds in intervals if label and activity in _BUSY)
        seconds /= plan.dims.devices_per_stage
        return [seconds * (stage == self._parallel.stage) for stage in range(len(plan.stages))]

    def add(self, sums: Sequence[float]) -> None:
        self._steps.append(sums)

    @property
    def usual(self) -> list[float]:
        if len(self._steps) < _FEWEST_STEPS:
            return []
        return [float(f"{median(seconds):.3g}") for seconds in zip(*self._steps, strict=True)]
