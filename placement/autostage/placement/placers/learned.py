"""Places ops freely on the devices of the best chains, by the policy and refinement."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from autostage.api.errors import UserError
from autostage.api.resources.job import JobSpec
from autostage.placement.branched.groups import Indices, atoms_of
from autostage.placement.branched.split import split_of
from autostage.placement.branched.task import Task
from autostage.placement.learned.policy import Policy, UnusableWeights, shipped
from autostage.placement.learned.search import best_placement, screened
from autostage.placement.placers.interface import Brief
from autostage.placement.search.budget import Allowance
from autostage.placement.search.candidate import Candidate, Split
from autostage.placement.search.preference import BRANCHING
from autostage.placement.search.shapes import Shape

logger = logging.getLogger(__name__)

MOST_GROUPS = 512
_MOST_STAGES = 32
_SECONDS = {"learned": 4.0, "auto": 1.0}
"""Of counted work for one search, by `parallelism.placer`."""
_SECONDS_PER_CHOICE = 1e-3
"""A search of few groups and devices needs less."""
_SEEDS, _SAMPLE = 3, 32
_REFINEMENT = 0.98
"""Under `auto` a search starts only if this much of the policy's best proposal would win."""


class Learned:
    name = "learned"

    def shapes(self, spec: JobSpec, legal: list[Shape]) -> list[Shape]:
        if spec.parallelism.sharded:
            raise UserError(
                "parallelism.placer is learned, whose stages cannot be sharded; remove parallelism.sharded, "
                "or set the placer to auto",
                "NoLegalPlan",
            )
        return [shape for shape in legal if _can_branch(shape)] or legal

    def splits(self, brief: Brief) -> list[Split]:
        if not _is_wanted(brief.spec):
            return []
        pinned, seeds = brief.spec.parallelism.placer == self.name, _seeds(brief)
        if not seeds:
            brief.notes.extend([f"The dp placer was used, because {_why_not(brief)}."] * pinned)
            return []
        try:
            policy = shipped()
        except UnusableWeights as error:
            brief.notes.append(f"The dp placer was used, because {error}; install autostage again.")
            logger.warning("%s", brief.notes[-1])
            return []
        splits = [split for split in _searched(brief, seeds, policy, pinned) if split.fits]
        if pinned and not splits:
            brief.notes.append("The dp placer was used, because no learned placement fits in memory.")
        return splits

    def bound_seconds(self, brief: Brief, devices: int) -> float:
        if not _is_wanted(brief.spec):
            return math.inf
        shapes = (shape for shape in brief.shapes if shape.devices <= devices and _can_branch(shape))
        return min((brief.search.bounds.of(shape, branched=True) for shape in shapes), default=math.inf)


def _is_wanted(spec: JobSpec) -> bool:
    """Its order of passes is its own, so under `auto` a pinned schedule rules it out."""
    pins = spec.parallelism
    return pins.placer == "learned" or (pins.placer == "auto" and pins.schedule is None)


def _can_branch(shape: Shape) -> bool:
    return 1 < shape.stages <= _MOST_STAGES and not shape.sharded


def _why_not(brief: Brief) -> str:
    if brief.search.problem.graph.whole_reason:
        return "the model cannot be split"
    return f"the learned one needs 2 to {_MOST_STAGES} stages that are not sharded"


def _seeds(brief: Brief) -> list[Split]:
    """The best chain of each of the best few grids of devices."""
    chains, seeds = brief.chains, dict[tuple[int, ...], Split]()
    for split in sorted(chains.found + chains.by_hand, key=brief.search.preference.score):
        if _can_branch(split.candidate.shape):
            seeds.setdefault(split.candidate.shape[:3], split)
    return list(seeds.values())[:_SEEDS]


def _searched(brief: Brief, seeds: list[Split], policy: Policy, pinned: bool) -> Iterator[Split]:
    """A few proposals tell which seed deserves the search."""
    search, trials = brief.search, list[tuple[float, Task, Indices]]()
    to_beat = math.inf if pinned else search.preference.score(brief.chains.best) / BRANCHING
    for seed in seeds:
        factor = search.preference.score(seed) / max(seed.step_seconds, 1e-12)
        if search.bounds.of(seed.candidate.shape, branched=True) * factor >= to_beat:
            continue
        if search.deadline.has_passed() and (trials or not pinned):
            break
        task, start = _task_of(seed, brief)
        fastest = min(one.step_seconds for one in screened(task, policy, _SAMPLE, np.random.default_rng(0)))
        trials.append((factor * min(fastest, task.seconds(start[None])[0]), task, start))
    for score, task, start in sorted(trials, key=lambda trial: trial[0])[:1]:
        if score * _REFINEMENT >= to_beat:
            return
        choices = task.groups.count * task.devices
        allowance = Allowance(
            min(_SECONDS[brief.spec.parallelism.placer], _SECONDS_PER_CHOICE * choices), search.deadline
        )
        placement = best_placement(task, policy, [start], allowance)
        if len(np.unique(placement)) < task.fewest_devices:  # The search only puts a price on that.
            placement = start
        yield split_of(task, placement)
        yield split_of(task, start)
        for shape in _siblings(task.candidate.shape, brief.shapes):
            other = replace(task, candidate=replace(task.candidate, shape=shape))
            if not search.deadline.has_passed():
                yield split_of(other, placement)


def _task_of(seed: Split, brief: Brief) -> tuple[Task, Indices]:
    """With the seed's own placement."""
    chain, shape, recompute = seed.candidate.chain, seed.candidate.shape, any(seed.recompute)
    freest = shape._replace(schedule="zero-bubble", recompute=False)
    candidate = Candidate(
        chain, freest if freest in brief.shapes and not recompute else shape, seed.candidate.layout
    )
    fewest = brief.spec.parallelism.stages or -(-brief.spec.devices.min // (shape.replicas * shape.tensor))
    task = Task(atoms_of(chain), candidate, recompute, max(fewest, 2)).merged(
        MOST_GROUPS, tuple(seed.positions)
    )
    return task, task.placement_of(seed)


def _siblings(shape: Shape, shapes: list[Shape]) -> list[Shape]:
    """With more chunks on a device, another micro-batch size or backward pass may be better."""
    return [
        other
        for other in shapes
        if other[:3] == shape[:3]
        and other != shape
        and not other.sharded
        and other.schedule in (shape.schedule, "1f1b")
        and shape.microbatches / 2 <= other.microbatches <= shape.microbatches * 2
    ]
