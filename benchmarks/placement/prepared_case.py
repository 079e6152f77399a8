"""A case made ready for the placers that give each group of ops a device."""

import time
from dataclasses import dataclass, replace

import numpy as np

from autostage.api.errors import UserError
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.problem import Problem
from autostage.placement.placers.learned.local_search.groups import Indices, atoms_of
from autostage.placement.placers.learned.local_search.task import PlacementTask
from benchmarks.placement.cases import Case
from benchmarks.placement.chains import best_dp, candidate_on

_GROUPS = 512


@dataclass(frozen=True)
class PreparedCase:
    """A case with dp's split, and the placement task that starts from it."""

    problem: Problem
    dp: Split
    dp_search_seconds: float
    task: PlacementTask
    """On all the devices, with the ops in dp's order and a border at each of its cuts."""
    start: Indices
    """dp's placement."""


def prepare(case: Case) -> PreparedCase:
    problem, began = Problem(case.graph, case.topology, "fp32"), time.process_time()
    if (dp := best_dp(problem, case)) is None:
        raise UserError(
            f"no chain of {case.graph_name} fits {case.cluster_name}, so there is nothing to compare with; "
            "lower --microbatches, or leave the graph out with --graphs"
        )
    search_seconds = time.process_time() - began
    candidate = candidate_on(problem, case.device_nodes, case.microbatches, "zero-bubble")
    candidate = replace(candidate, chain=dp.candidate.chain)
    task = PlacementTask(atoms_of(candidate.chain), candidate).merged(_GROUPS, tuple(dp.positions))
    return PreparedCase(problem, dp, search_seconds, task, _placement_of(dp, task, case.device_nodes))


def _placement_of(split: Split, task: PlacementTask, device_nodes: list[str]) -> Indices:
    free, devices = list[str | None](device_nodes), []
    for ((machine, _),) in split.candidate.mapping.stage_machines:
        devices.append(free.index(machine.node.name))
        free[devices[-1]] = None
    chunks = np.searchsorted(split.positions, task.groups.positions[:-1], side="right") - 1
    return np.array(devices, dtype=np.int64)[split.candidate.stage_of][chunks]
