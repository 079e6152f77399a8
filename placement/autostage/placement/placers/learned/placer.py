"""The `learned` placer: gives any ops to any of the devices that the joint search chose."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from autostage.api.dims import ParallelDims
from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.candidates.preference import BRANCHING
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.placers.learned.local_search.groups import Indices, atoms_of
from autostage.placement.placers.learned.local_search.task import PlacementTask
from autostage.placement.placers.learned.local_search.to_split import split_of
from autostage.placement.placers.learned.policy import Policy, UnusableWeights, shipped
from autostage.placement.placers.learned.search import best_placement, screened
from autostage.placement.search.budget import PacedBudget
from autostage.placement.search.degrees import sharding_pin
from autostage.placement.search.joint import JointSearch, SearchResult
from autostage.placement.search.variants import MANY_CONFIGS

logger = logging.getLogger(__name__)

MOST_GROUPS = 512
_MOST_STAGES = 32
_SECONDS = {"learned": 4.0, "auto": 1.0}
"""The counted work of one search, by `parallelism.placer`."""
_SECONDS_PER_CHOICE = 1e-3
"""A search of few groups and devices needs less."""
_SEEDS, _SAMPLE = 3, 32
_REFINEMENT = 0.98
"""Under `auto`, a search starts only if the policy's best proposal would win once multiplied by this."""


class LearnedPlacer:
    """Starts from the best contiguous splits, and searches for a faster one whose chunks form a graph."""

    name = "learned"

    def configs(self, spec: JobSpec, legal: list[ParallelConfig]) -> list[ParallelConfig]:
        if pin := sharding_pin(spec.parallelism):
            raise UserError(
                f"parallelism.placer is learned, whose stages cannot be sharded; remove parallelism.{pin}, "
                "or set the placer to auto",
                "NoLegalPlan",
            )
        return [config for config in legal if _can_branch(config)] or legal

    def splits(self, search: JointSearch, result: SearchResult, notes: list[str]) -> list[Split]:
        if not _is_wanted(search.spec):
            return []
        pinned, seeds = search.spec.parallelism.placer == self.name, _seeds(search, result)
        if not seeds:
            notes.extend([f"The dp placer was used, because {_why_not(search)}."] * pinned)
            return []
        try:
            policy = shipped()
        except UnusableWeights as error:
            notes.append(f"The dp placer was used, because {error}; install autostage again.")
            logger.warning("%s", notes[-1])
            return []
        splits = [split for split in _searched(search, result, seeds, policy, pinned) if split.fits]
        if pinned and not splits:
            notes.append("The dp placer was used, because no learned placement fits in memory.")
        return splits

    def bound_seconds(self, search: JointSearch, result: SearchResult, devices: int) -> float:
        if not _is_wanted(search.spec):
            return math.inf
        configs = (
            config for config in result.configs if config.dims.devices <= devices and _can_branch(config)
        )
        return min((search.bounds.of(config, branched=True) for config in configs), default=math.inf)


def _is_wanted(spec: JobSpec) -> bool:
    """Whether to run. It makes its own order of passes, so under `auto` a pinned schedule rules it out."""
    pins = spec.parallelism
    return pins.placer == "learned" or (pins.placer == "auto" and pins.schedule is None)


def _can_branch(config: ParallelConfig) -> bool:
    return 1 < config.dims.stages <= _MOST_STAGES and not config.sharded


def _why_not(search: JointSearch) -> str:
    if search.problem.graph.whole_reason:
        return "the model cannot be split"
    return f"the learned one needs 2 to {_MOST_STAGES} stages that are not sharded"


def _seeds(search: JointSearch, result: SearchResult) -> list[Split]:
    """Returns the splits to start from: the best contiguous one for each of the best few sets of degrees."""
    seeds = dict[ParallelDims, Split]()
    for split in sorted(result.found + result.baselines, key=search.preference.score):
        if _can_branch(split.candidate.config):
            seeds.setdefault(split.candidate.config.dims, split)
    is_hurried = len(result.configs) > MANY_CONFIGS and search.spec.parallelism.placer == "auto"
    return list(seeds.values())[: 1 if is_hurried else _SEEDS]


def _searched(
    search: JointSearch, result: SearchResult, seeds: list[Split], policy: Policy, pinned: bool
) -> Iterator[Split]:
    """Screens each seed with a few proposals, searches from the best one, and yields the results."""
    trials = list[tuple[float, PlacementTask, Indices]]()
    to_beat = math.inf if pinned else search.preference.score(result.best) / BRANCHING
    for seed in seeds:
        factor = search.preference.score(seed) / max(seed.step_seconds, 1e-12)
        if _least_seconds(search, seed) * factor >= to_beat:
            continue
        if search.deadline.has_passed() and (trials or not pinned):
            break
        task, start = _task_of(seed, search.spec, result.configs)
        fastest = min(one.step_seconds for one in screened(task, policy, _SAMPLE, np.random.default_rng(0)))
        trials.append((factor * min(fastest, task.seconds(start[None])[0]), task, start))
    for score, task, start in sorted(trials, key=lambda trial: trial[0])[:1]:
        if score * _REFINEMENT >= to_beat:
            return
        choices = task.groups.count * task.devices
        budget = PacedBudget(
            min(_SECONDS[search.spec.parallelism.placer], _SECONDS_PER_CHOICE * choices), search.deadline
        )
        placement = best_placement(task, policy, [start], budget)
        if len(np.unique(placement)) < task.fewest_devices:  # The search only puts a price on that.
            placement = start
        yield split_of(task, placement)
        yield split_of(task, start)
        for config in _siblings(task.candidate.config, result.configs):
            other = replace(task, candidate=replace(task.candidate, config=config))
            if not search.deadline.has_passed():
                yield split_of(other, placement)


def _least_seconds(search: JointSearch, seed: Split) -> float:
    """Returns a step time that no other placement on the seed's devices is likely to beat."""
    bound = search.bounds.of(seed.candidate.config, branched=True)
    if len(seed.candidate.mapping.devices) > 1 or not any(seed.recompute):
        return bound
    return max(bound, fmean(seed.busy_seconds))  # The bound leaves recomputation out.


def _task_of(seed: Split, spec: JobSpec, configs: Sequence[ParallelConfig]) -> tuple[PlacementTask, Indices]:
    """Returns the task on the seed's devices, and the seed's own placement."""
    chain, config, recompute = seed.candidate.chain, seed.candidate.config, max(seed.recompute)
    zero_bubble = replace(config, schedule="zero-bubble", recompute=False)
    candidate = Candidate(
        chain, zero_bubble if zero_bubble in configs and not recompute else config, seed.candidate.mapping
    )
    fewest = spec.parallelism.stages or -(-spec.devices.min // config.dims.devices_per_stage)
    task = PlacementTask(atoms_of(chain), candidate, recompute, max(fewest, 2)).merged(
        MOST_GROUPS, tuple(seed.positions)
    )
    return task, task.placement_of(seed)


def _siblings(config: ParallelConfig, configs: Sequence[ParallelConfig]) -> list[ParallelConfig]:
    """Returns similar configs, since more chunks may suit another micro-batch size or schedule."""
    return [
        other
        for other in configs
        if (other.dims, other.sharing) == (config.dims, config.sharing)
        and other != config
        and not other.sharded
        and other.schedule in (config.schedule, "1f1b")
        and config.microbatches / 2 <= other.microbatches <= config.microbatches * 2
    ]
