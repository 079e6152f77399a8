"""The rivals that cut the graph as a chain, and run it under the product's fixed schedules."""

import math
from collections.abc import Iterator
from itertools import product

from autostage import placement
from autostage.api.dims import ParallelDims
from autostage.api.errors import UserError
from autostage.api.resources.job import Devices, JobSpec, Parallelism, Schedule, TrainingSettings
from autostage.placement.candidates.candidate import Candidate, Split
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.mapping.device_mapping import DeviceMapping
from autostage.placement.schedules.table import SCHEDULE_TRAITS
from autostage.placement.search.cuts.equal_layers import equal_layers
from benchmarks.placement.bounds import lower_bound_seconds
from benchmarks.placement.cases import Case

_TIME_LIMIT_SECONDS = 600
"""Never reached, so that the figures do not depend on how busy the machine is."""
_IN_REACH = 1.05
"""The planner prefers 1F1B by 2%, and ranks schedules by a forecast. So near its best, each gets a turn."""


def candidate_on(
    problem: Problem, device_nodes: list[str], microbatches: int, schedule: Schedule
) -> Candidate:
    """Returns a candidate with a stage on each device, and a pod on each node, so its fast links count."""
    machines = {machine.node.name: machine for machine in problem.cluster.machines}
    dims = ParallelDims(stages=len(device_nodes))
    mapping = DeviceMapping(
        problem.cluster, tuple(((machines[name], 1),) for name in device_nodes), dims, True
    )
    recompute = False if SCHEDULE_TRAITS[schedule].splits_backward else None
    config = ParallelConfig(dims, microbatches, 1, schedule, False, recompute)
    return Candidate(problem.chains.undivided, config, mapping)


def one_device(problem: Problem, case: Case) -> Split | None:
    candidates = (candidate_on(problem, [name], case.microbatches, "1f1b") for name in set(case.device_nodes))
    return _fastest(candidate.fitted([0, candidate.chain.atoms]) for candidate in candidates)


def best_equal_layers(problem: Problem, case: Case) -> Split | None:
    """On any number of the fastest devices from two, in either direction, under any schedule."""
    choices = product(
        range(2, len(case.device_nodes) + 1), (1, -1) if case.is_mixed else (1,), SCHEDULE_TRAITS
    )
    return _fastest(
        equal_layers(
            candidate_on(problem, case.device_nodes[:count][::direction], case.microbatches, schedule)
        )
        for count, direction, schedule in choices
    )


def best_dp(problem: Problem, case: Case) -> Split | None:
    """The fastest of the product's plans for each number of stages, so that it spares no device."""
    devices = candidate_on(problem, case.device_nodes, case.microbatches, "1f1b").mapping.stage_devices
    found = list[Split]()

    def best_seconds() -> float:
        return min((split.step_seconds for split in found), default=math.inf)

    for count in range(len(devices), 0, -1):
        if lower_bound_seconds(case.graph, devices[:count], case.microbatches) < best_seconds():
            found += _planned(problem, case, count, None)
    for split in sorted(found, key=lambda split: split.step_seconds):
        config = split.candidate.config
        if config.dims.stages > 1 and split.step_seconds < _IN_REACH * best_seconds():
            for schedule in (other for other in SCHEDULE_TRAITS if other != config.schedule):
                found += _planned(problem, case, config.dims.stages, schedule)
    return _fastest(iter(found))


def _planned(problem: Problem, case: Case, stages: int, schedule: Schedule | None) -> list[Split]:
    spec = JobSpec(
        entrypoint="profile:job",
        training=TrainingSettings(steps=1, global_batch_size=case.microbatches, micro_batch_size=1),
        devices=Devices(min=stages, max=stages),
        parallelism=Parallelism(
            stages=stages, replicas=1, tensor=1, schedule=schedule, pod_layout="PerNode", placer="dp"
        ),
    )
    try:
        return [problem.split_of(placement.plan(case.graph, case.topology, spec, _TIME_LIMIT_SECONDS))]
    except UserError:  # Too few ops or too little memory for these pins.
        return []


def _fastest(splits: Iterator[Split | None]) -> Split | None:
    return min(filter(None, splits), key=lambda split: split.step_seconds, default=None)
