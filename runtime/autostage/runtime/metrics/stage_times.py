"""The usual time that each stage of a pipeline computes in a step, for the operator to judge the plan by."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median

from autostage.api.documents.reports import MAX_STAGES
from autostage.runtime.distributed.mesh import Groups
from autostage.runtime.timing.clock import Activity, Segment

_FEWEST_STEPS, _MOST_STEPS = 7, 15
_BUSY = Activity.COMPUTE, Activity.COMMUNICATION


class StageTimes:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._steps: deque[Sequence[float]] = deque(maxlen=_MOST_STEPS)

    def own_terms(self, segments: Iterable[Segment]) -> list[float]:
        """Summed over all ranks, these are each stage's mean seconds in its passes and its update."""
        plan = self._groups.plan
        if not 1 < len(plan.stages) <= MAX_STAGES:
            return []
        seconds = sum(seconds for activity, label, seconds in segments if label and activity in _BUSY)
        seconds /= plan.replicas * plan.tensor
        return [seconds * (stage == self._groups.stage) for stage in range(len(plan.stages))]

    def add(self, sums: Sequence[float]) -> None:
        self._steps.append(sums)

    @property
    def usual(self) -> list[float]:
        if len(self._steps) < _FEWEST_STEPS:
            return []
        return [float(f"{median(seconds):.3g}") for seconds in zip(*self._steps, strict=True)]
