"""Every placer on one case, each judged by the product's simulator."""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from threading import Event
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from autostage.placement import compiled
from autostage.placement.branched.groups import Indices
from autostage.placement.branched.split import split_of
from autostage.placement.branched.task import Task
from autostage.placement.learned import policy, search
from autostage.placement.search.budget import Allowance, Deadline
from autostage.placement.search.candidate import Split
from benchmarks.placement import heuristics
from benchmarks.placement.annealing import annealed
from benchmarks.placement.arena import Arena, arena_of
from benchmarks.placement.bounds import lower_bound_seconds
from benchmarks.placement.cases import Case
from benchmarks.placement.chains import best_equal_layers, one_device
from benchmarks.placement.report import DP, Outcome, Result, timed_names

_PROPOSALS = 64
_WARMING_SECONDS = 0.2
_warm = Event()


class Rules(NamedTuple):
    seconds: tuple[float, ...]
    seed: int = 0
    weights: Path | None = None


class CpuAllowance(Allowance):
    """In this process's CPU time, which other processes do not advance, instead of counted work."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds, Deadline())
        self._began = time.process_time()

    @property
    def part_spent(self) -> float:
        return (time.process_time() - self._began) / self.seconds


def contest(case: Case, rules: Rules) -> Outcome:
    weights = policy_of(rules.weights)
    if not _warm.is_set():
        _warm_up(case, weights)
    arena = arena_of(case)
    task, start = arena.task, arena.start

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
        "one device": chained(partial(one_device, arena.problem, case)),
        "equal layers": chained(partial(best_equal_layers, arena.problem, case)),
        **({"METIS": placed(partial(heuristics.metis, task))} if heuristics.has_metis() else {}),
        "earliest finish": placed(partial(heuristics.earliest_finish, task)),
        DP: _result(arena.dp, arena.dp_search_seconds),
        "dp, list order": _result(listed, arena.dp_search_seconds + listing_seconds),
        "policy alone": placed(partial(best_proposal, task, weights, np.random.default_rng(rules.seed))),
    }
    for seconds in rules.seconds:
        annealing, learned = timed_names(seconds)
        results[annealing] = placed(partial(annealed, task, start, seconds, rules.seed), listed)
        results[learned] = placed(partial(_learned, arena, rules, seconds), listed)
    bound = lower_bound_seconds(case.graph, task.candidate.layout.stage_devices, case.microbatches)
    return Outcome(
        case.graph_name, case.cluster_name, task.devices, case.is_mixed, case.is_branched, bound, results
    )


def best_proposal(task: Task, weights: policy.Policy, rng: np.random.Generator) -> Indices:
    placements = search.proposals(task, weights, _PROPOSALS, rng)
    return placements[task.seconds(placements).argmin()]


@cache
def policy_of(weights: Path | None) -> policy.Policy:
    return policy.Policy.load(weights) if weights else policy.shipped()


def _warm_up(case: Case, weights: policy.Policy) -> None:
    """A kernel is compiled only once it has had enough work, which must not happen on a placer's time."""
    with patch.object(compiled, "_INTERPRETED_STEPS", -1):
        arena = arena_of(case)
        search.best_placement(arena.task, weights, [arena.start], Allowance(_WARMING_SECONDS, Deadline()))
        annealed(arena.task, arena.start, 0.001)
    _warm.set()


def _learned(arena: Arena, rules: Rules, seconds: float) -> Indices:
    return search.best_placement(
        arena.task, policy_of(rules.weights), [arena.start], CpuAllowance(seconds), rules.seed
    )


def _result(split: Split | None, search_seconds: float) -> Result:
    if split is None or not split.fits:
        return Result(None, None, search_seconds)
    return Result(split.step_seconds, len(split.positions) - 1, search_seconds)
