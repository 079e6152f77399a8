"""Every placer on one case, each judged by the product's simulator."""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from threading import Event
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from autostage.placement import jit
from autostage.placement.candidates.candidate import Split
from autostage.placement.placers.learned import policy, search
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import PlacementTask
from autostage.placement.placers.learned.local_search.to_split import split_of
from autostage.placement.search.budget import Deadline, PacedBudget
from benchmarks.placement import heuristics
from benchmarks.placement.annealing import annealed
from benchmarks.placement.bounds import lower_bound_seconds
from benchmarks.placement.cases import Case
from benchmarks.placement.chains import best_equal_layers, one_device
from benchmarks.placement.prepared_case import PreparedCase, prepare
from benchmarks.placement.report import DP, Outcome, Result, timed_names

_PROPOSALS = 64
_WARMING_SECONDS = 0.2
_warm = Event()


class Conditions(NamedTuple):
    """The search times, the seed and the policy under which the placers are compared."""

    seconds: tuple[float, ...]
    seed: int = 0
    weights: Path | None = None


class CpuTimeBudget(PacedBudget):
    """A budget of this process's CPU time, which other processes do not advance, instead of counted work."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds, Deadline())
        self._began = time.process_time()

    @property
    def part_spent(self) -> float:
        return (time.process_time() - self._began) / self.seconds


def compare(case: Case, conditions: Conditions) -> Outcome:
    weights = policy_of(conditions.weights)
    if not _warm.is_set():
        _warm_up(case, weights)
    prepared = prepare(case)
    task, start = prepared.task, prepared.start

    def chained(placer: Callable[[], Split | None]) -> Result:
        began = time.process_time()
        split = placer()
        return _result(split, time.process_time() - began)

    def placed(placer: Callable[[], Indices], *fallbacks: Split) -> Result:
        began = time.process_time()
        placement = placer()
        seconds = time.process_time() - began
        splits = (split for split in (split_of(task, placement), *fallbacks) if split.fits)
        return _result(min(splits, key=lambda split: split.step_seconds, default=None), seconds)

    began = time.process_time()
    listed = split_of(task, start)
    listing_seconds = time.process_time() - began
    results = {
        "one device": chained(partial(one_device, prepared.problem, case)),
        "equal layers": chained(partial(best_equal_layers, prepared.problem, case)),
        **({"METIS": placed(partial(heuristics.metis, task))} if heuristics.has_metis() else {}),
        "earliest finish": placed(partial(heuristics.earliest_finish, task)),
        DP: _result(prepared.dp, prepared.dp_search_seconds),
        "dp, list order": _result(listed, prepared.dp_search_seconds + listing_seconds),
        "policy alone": placed(partial(best_proposal, task, weights, np.random.default_rng(conditions.seed))),
    }
    for seconds in conditions.seconds:
        annealing, learned = timed_names(seconds)
        results[annealing] = placed(partial(annealed, task, start, seconds, conditions.seed), listed)
        results[learned] = placed(partial(_learned, prepared, conditions, seconds), listed)
    bound = lower_bound_seconds(case.graph, task.candidate.mapping.stage_devices, case.microbatches)
    return Outcome(
        case.graph_name, case.cluster_name, task.devices, case.is_mixed, case.is_branched, bound, results
    )


def best_proposal(task: PlacementTask, weights: policy.Policy, rng: np.random.Generator) -> Indices:
    placements = search.proposals(task, weights, _PROPOSALS, rng)
    return placements[task.seconds(placements).argmin()]


@cache
def policy_of(weights: Path | None) -> policy.Policy:
    return policy.Policy.load(weights) if weights else policy.shipped()


def _warm_up(case: Case, weights: policy.Policy) -> None:
    """A kernel is compiled only once it has had enough work, which must not happen on a placer's time."""
    with patch.object(jit, "_INTERPRETED_STEPS", -1):
        prepared = prepare(case)
        search.best_placement(
            prepared.task, weights, [prepared.start], PacedBudget(_WARMING_SECONDS, Deadline())
        )
        annealed(prepared.task, prepared.start, 0.001)
    _warm.set()


def _learned(prepared: PreparedCase, conditions: Conditions, seconds: float) -> Indices:
    return search.best_placement(
        prepared.task,
        policy_of(conditions.weights),
        [prepared.start],
        CpuTimeBudget(seconds),
        conditions.seed,
    )


def _result(split: Split | None, search_seconds: float) -> Result:
    if split is None or not split.fits:
        return Result(None, None, search_seconds)
    return Result(split.step_seconds, len(split.positions) - 1, search_seconds)
