"""Adds up each rank's timed intervals, and every few seconds combines all ranks' into `Measurements`."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from autostage.api.documents.assignment import Assignment
from autostage.api.documents.measurements import Measurements, StageMeasurement
from autostage.runtime.distributed.context import ParallelContext
from autostage.runtime.metrics.device import PeakMemory, cpu_flops_per_second
from autostage.runtime.metrics.loss_curve import LossCurve
from autostage.runtime.timing.clock import Activity, Interval
from autostage.runtime.timing.timeline import PipelineTimelines, StepTimeline, timeline_of

_WARM_UP_STEPS = 2
"""The first update, which makes the optimizer's state, is timed with the second step."""
_PERIOD_SECONDS, _PERIODS = 5.0, 12
_PERIOD_OVER_COST = 500
"""A large gang or a slow volume lengthens the period, so that measuring stays this cheap."""
_COLUMNS = [Activity.COMPUTE, Activity.COMMUNICATION, Activity.IDLE, Activity.DATA_WAIT, Activity.CHECKPOINT]
_FIELDS = [f"{activity.name.lower()}_seconds" for activity in _COLUMNS]
_, _COMMUNICATION, _IDLE, _DATA_WAIT, _CHECKPOINT = range(len(_COLUMNS))
_RECEIVE = len(_COLUMNS)
_COLUMN = {
    activity: index for index, activity in enumerate([*_COLUMNS, Activity.RECEIVE, Activity.EVALUATION])
}


class _Period(NamedTuple):
    steps: int
    seconds: torch.Tensor
    """By stage and field: the sum over the steps, and the mean over the stage's ranks."""


class StepMeter:
    """Collects this rank's time by activity, and publishes the means of each stage."""

    def __init__(
        self,
        assignment: Assignment,
        parallel: ParallelContext,
        weights: Iterable[torch.Tensor],
        publish: Callable[[Measurements], None],
    ) -> None:
        self._assignment, self._parallel, self._publish = assignment, parallel, publish
        precision, on_cpu = assignment.spec.training.precision, parallel.device.type == "cpu"
        self._own_peak = cpu_flops_per_second(precision) if on_cpu else 0.0
        self._memory, self._pipeline = PeakMemory(parallel.device, weights), PipelineTimelines(parallel.plan)
        self.losses = LossCurve()
        self._steps_seen, self._due_at = 0, 0.0
        self._start_over()

    @property
    def due(self) -> bool:
        return self._steps_seen >= _WARM_UP_STEPS and time.perf_counter() > self._due_at

    def add(self, intervals: Sequence[Interval], step: int, loss: float, publish: bool) -> None:
        """Records one step. Publishing is collective, so all ranks must pass the same `publish`."""
        if self._steps_seen <= _WARM_UP_STEPS:
            self._start_over()
        self._steps_seen += 1
        self._steps.append(row := [0.0] * len(_COLUMN))
        for activity, _, seconds in intervals:
            row[_COLUMN[activity]] += seconds
        self.losses.add(step, loss)
        if publish:
            began = time.perf_counter()
            with self._parallel.clock.doing(Activity.IDLE):
                self._publish(self._measure(self._gather_timelines(timeline_of(intervals)), step))
            ended = time.perf_counter()
            pause = (ended - began) * _PERIOD_OVER_COST if self._steps_seen > _WARM_UP_STEPS + 1 else 0
            self._due_at = ended + min(max(_PERIOD_SECONDS, pause), 60)

    def _start_over(self) -> None:
        self._steps: list[list[float]] = []
        self._periods: deque[_Period] = deque(maxlen=_PERIODS)
        self._all = _Period(0, torch.zeros(()))

    def _gather_timelines(self, own: StepTimeline) -> list[StepTimeline]:
        timelines: list[Any] = [own] * self._parallel.dims.stages
        if len(timelines) > 1:
            dist.all_gather_object(timelines, own, self._parallel.host_pipeline_group)
        return timelines

    def _own_seconds(self, timelines: Sequence[StepTimeline]) -> torch.Tensor:
        """Returns this rank's seconds by activity in the current period, with each wait under its cause."""
        steps = torch.tensor(self._steps, dtype=torch.float64)
        seconds = steps.sum(0)
        waits = seconds[[_COMMUNICATION, _IDLE, _DATA_WAIT, _RECEIVE]].sum()
        collectives, seconds[_DATA_WAIT] = self._shared_waits(steps)
        in_step = sum(
            stop - start for start, stop in self._pipeline.transfers(timelines, self._parallel.stage)
        )
        seconds[_COMMUNICATION] = collectives + min(in_step * len(steps), float(seconds[_RECEIVE]))
        seconds[_IDLE] = waits - seconds[_COMMUNICATION] - seconds[_DATA_WAIT]
        return seconds[: len(_COLUMNS)]

    def _shared_waits(self, steps: torch.Tensor) -> list[float]:
        """Returns the seconds that the whole stage waited for collectives, and for data.

        Only the rank that comes last to a collective waits for the links alone; the others also wait for
        that rank. And a step has its data only when the slowest replica has.
        """
        parallel, stages = self._parallel, self._parallel.dims.stages
        collectives = steps[:, _COMMUNICATION] + (steps[:, _IDLE] if stages == 1 else 0)
        least = torch.full((stages, 2, len(steps)), torch.inf, dtype=torch.float64)
        least[parallel.stage] = torch.stack(
            [collectives * (parallel.dims.devices > 1), -steps[:, _DATA_WAIT]]
        )
        if parallel.dims.devices > stages:
            dist.all_reduce(least, dist.ReduceOp.MIN, parallel.host_group)
        return least[parallel.stage].sum(1).abs().tolist()

    def _measure(self, timelines: Sequence[StepTimeline], step: int) -> Measurements:
        parallel, plan = self._parallel, self._parallel.plan
        table = torch.zeros(plan.devices, len(_FIELDS) + 2, dtype=torch.float64)
        own = [*self._own_seconds(timelines).tolist(), self._memory.bytes(), self._own_peak]
        table[parallel.rank] = torch.tensor(own, dtype=torch.float64)
        if plan.devices > 1:
            dist.all_reduce(table, group=parallel.host_group)
        dims = parallel.dims
        by_stage = torch.tensor([dims.ranks_of_stage(stage) for stage in range(dims.stages)])
        means = self._means(table[by_stage, :-2].mean(1))
        step_seconds = float(means.sum(1).mean())
        peak = float(table[:, -1].sum()) or plan.peak_flops_per_second
        spans_by_stage = self._pipeline.spans(timelines) if parallel.rank == 0 else [[] for _ in timelines]
        return Measurements(
            fingerprint=plan.fingerprint,
            attempt=self._assignment.attempt,
            step=step,
            steps=sum(period.steps for period in self._periods),
            step_seconds=step_seconds,
            samples_per_second=self._assignment.spec.training.global_batch_size / step_seconds,
            peak_flops_ratio=plan.step_flops / step_seconds / peak if plan.step_flops and peak else None,
            stages=[
                StageMeasurement(timeline=timeline, **dict(zip(_FIELDS, row, strict=True)))
                for row, timeline in zip(means.clamp(min=0).tolist(), spans_by_stage, strict=True)
            ],
            memory_bytes=table[:, -2].long().tolist(),
            losses=self.losses.points if parallel.rank == 0 else [],
        )

    def _means(self, seconds: torch.Tensor) -> torch.Tensor:
        """Returns the seconds in a step, averaged over the latest periods.

        Checkpoints may be rarer than that, so their time is averaged over the whole attempt.
        """
        steps, self._steps = len(self._steps), []
        self._periods.append(_Period(steps, seconds))
        self._all = _Period(self._all.steps + steps, self._all.seconds + seconds)
        means = torch.stack([p.seconds for p in self._periods]).sum(0) / sum(p.steps for p in self._periods)
        means[:, _CHECKPOINT] = self._all.seconds[:, _CHECKPOINT] / self._all.steps
        return means
