"""Replays a workload through the product's scheduler, with its default settings."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autostage.operator.accounting.allocation import Allocation
from autostage.operator.accounting.queues import Queues
from autostage.operator.admission.actions.interrupt import GROWTH_PAUSE_SECONDS
from autostage.operator.core.settings import SchedulingSettings
from autostage.operator.scheduler.policy import schedule
from autostage.operator.scheduler.sizing import repays
from autostage.operator.scheduler.snapshot import Gang, Reallocation, Snapshot
from benchmarks.scheduling.speeds import GPUS, NODE_TABLE
from benchmarks.scheduling.workload import START_SECONDS, STOP_SECONDS, TEAMS, Job

_SETTINGS = SchedulingSettings()
_SPECS = {team: {"namespaces": [team], "gpus": {"guaranteed": GPUS // len(TEAMS)}} for team in TEAMS}
_QUEUES = Queues(({"metadata": {"name": name}, "spec": spec} for name, spec in _SPECS.items()), NODE_TABLE)
_DEMAND = np.array([1.0, 1.0, 0.0])


@dataclass(eq=False)
class Run:
    """One job's progress and devices during a replay."""

    job: Job
    steps_left: float
    estimate: float
    """The scheduler takes the job to be this many times as long as it is."""
    waiting_since: float
    allocation: Allocation | None = None
    trains_from: float = math.inf
    stops_at: float | None = None
    returning: bool = False
    preferred: Allocation | None = None
    next_growth: float = 0

    @property
    def is_holding(self) -> bool:
        return self.allocation is not None and self.stops_at is None

    def end(self, now: float) -> float:
        assert self.allocation
        return max(now, self.trains_from) + self.steps_left * self.allocation.step_seconds

    def next_event(self, now: float) -> float:
        if not self.is_holding:
            return self.stops_at or math.inf
        times = (self.end(now), self.trains_from + _SETTINGS.min_run_seconds, self.next_growth)
        return min(time for time in times if time > now)

    def on(self, allocation: Allocation) -> Allocation:
        """Returns the allocation with the step time that a real plan has on its nodes."""
        return Allocation(
            allocation.devices_by_node, self.job.model.step_seconds(allocation.devices_by_node.values())
        )

    def gangs(self, now: float) -> list[Gang]:
        team, curve = _QUEUES.named[self.job.team].quotas["gpu"], self.job.model.curve
        gang = Gang(
            self,
            team,
            _DEMAND,
            curve.eligible.counts(NODE_TABLE),
            curve.options(NODE_TABLE),
            self.steps_left * self.estimate,
            self.job.arrival,
            restart_seconds=START_SECONDS + STOP_SECONDS,
        )
        if self.is_holding:
            gang.allocation, gang.interruptible_at = (
                self.allocation,
                self.trains_from + _SETTINGS.min_run_seconds,
            )
            gang.grows = now >= self.next_growth
            return [gang]
        gang.waiting_since, gang.returning, gang.preferred = (
            self.waiting_since,
            self.returning,
            self.preferred,
        )
        return (
            [gang, Gang(None, team, _DEMAND, NODE_TABLE.zeros, allocation=self.allocation, terminating=True)]
            if self.allocation
            else [gang]
        )


class Replay:
    """Simulates a workload to its end, event by event, and records each job's completion time."""

    def __init__(self, jobs: Sequence[Job], misjudgement: float = 0, seed: int = 0) -> None:
        """`misjudgement` is the deviation of the logarithm of each job's predicted length."""
        estimates = np.random.default_rng(seed).lognormal(0, misjudgement, len(jobs)).tolist()
        self._coming = deque(
            Run(job, job.steps, e, job.arrival) for job, e in zip(jobs, estimates, strict=True)
        )
        self._runs: list[Run] = []
        self._now = 0.0
        self.completion_seconds: list[float] = []
        self.interruptions = 0
        while self._coming or self._runs:
            self._advance()
            while self._run_cycle():
                pass

    def _advance(self) -> None:
        before, arrival = self._now, self._coming[0].job.arrival if self._coming else math.inf
        self._now = now = min([arrival, *(run.next_event(before) for run in self._runs)])
        assert now < math.inf, "jobs wait while nothing runs"
        for run in list(self._runs):
            if run.is_holding and run.end(before) <= now + 1e-6:
                self._runs.remove(run)
                self.completion_seconds.append(now - run.job.arrival)
            elif run.is_holding and run.allocation:
                run.steps_left -= max(now - max(before, run.trains_from), 0) / run.allocation.step_seconds
            elif run.stops_at is not None and run.stops_at <= now:
                run.allocation = run.stops_at = None
        if arrival <= now:
            self._runs.append(self._coming.popleft())

    def _run_cycle(self) -> bool:
        """Runs the scheduler and applies its result. Returns whether another cycle is needed."""
        now, free = self._now, NODE_TABLE.allocatable.copy()
        for run in self._runs:
            for node, devices in run.allocation.devices_by_node.items() if run.allocation else ():
                free[node] -= devices * _DEMAND
        assert free.min() >= 0, "a node is overcommitted"
        gangs = [gang for run in self._runs for gang in run.gangs(now)]
        result, changed = schedule(Snapshot(now, free, gangs, {}, _SETTINGS.patience_seconds)), False
        for gang, start in result.nominations.items():
            run = _run_of(gang)
            run.preferred = start.allocation
            if run.allocation is None:
                run.allocation, run.trains_from, run.returning = (
                    run.on(start.allocation),
                    now + START_SECONDS,
                    False,
                )
                changed = True
        for beneficiary in dict.fromkeys(change.beneficiary for change in result.reallocations.values()):
            changed = True
            if beneficiary.allocation and not _growth_repays(
                beneficiary, result.reallocations.get(beneficiary)
            ):
                _run_of(beneficiary).next_growth = now + GROWTH_PAUSE_SECONDS
                continue
            for gang, change in result.reallocations.items():
                if change.beneficiary is beneficiary:
                    run = _run_of(gang)
                    run.stops_at, run.waiting_since = now + STOP_SECONDS, now
                    run.preferred, run.returning = change.allocation, change.allocation is not None
                    self.interruptions += 1
        return changed


def _run_of(gang: Gang) -> Run:
    assert isinstance(gang.name, Run)
    return gang.name


def _growth_repays(gang: Gang, change: Reallocation | None) -> bool:
    if not (gang.allocation and change and change.allocation and change.beneficiary is gang):
        return False
    return repays(gang, gang.allocation.step_seconds, _run_of(gang).on(change.allocation).step_seconds)
