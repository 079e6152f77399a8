"""The planner's entry point: runs the search and the placers, and returns the best plan."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.hardware.topology import Topology
from autostage.api.manifests.cel import check_spec
from autostage.api.resources.job import JobSpec
from autostage.api.schedule.plan_check import check
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.gradient_exchange import with_simplest_exchange
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import ParallelConfig
from autostage.placement.explain.alternatives import alternatives
from autostage.placement.explain.coupling import coupling_notes
from autostage.placement.explain.memory_parts import memory_parts
from autostage.placement.explain.shortage import shortage
from autostage.placement.placers.dp import DpPlacer
from autostage.placement.placers.interface import Placer
from autostage.placement.placers.learned.placer import LearnedPlacer
from autostage.placement.plan_builder import plan_of
from autostage.placement.search.budget import Deadline
from autostage.placement.search.joint import JointSearch, SearchResult
from autostage.placement.search.legal_configs import legal_configs
from autostage.placement.search.offload import with_offload
from autostage.placement.speedups import choose_speedups

PLACERS: dict[str, Placer] = {placer.name: placer for placer in (DpPlacer(), LearnedPlacer())}
CUT_SHORT = "The search reached its time limit, so there may be a faster plan."


def plan(
    graph: Graph,
    topology: Topology,
    spec: JobSpec,
    time_limit_seconds: float = 30.0,
    profiles: Sequence[Profile] = (),
) -> Plan:
    """Returns the best plan found. It is the same every time, unless the time limit cuts the search short.

    Raises `DoesNotFit` if other free devices could help, and a plain `UserError` if none could.
    """
    check_spec(spec)
    chosen = plan_validated(graph, topology, spec, time_limit_seconds, profiles)
    chosen.steps = spec.training.steps or graph.steps
    return chosen


def plan_validated(
    graph: Graph,
    topology: Topology,
    spec: JobSpec,
    time_limit_seconds: float,
    profiles: Sequence[Profile] = (),
) -> Plan:
    """`plan` for a spec that the API server has validated, so that the operator needs no CEL library."""
    deadline = Deadline(time.monotonic() + time_limit_seconds)
    problem = Problem(graph, topology, spec.training.precision, profiles)
    placers = [PLACERS[name] for name in PLACERS if spec.parallelism.placer in ("auto", name)]
    legal = legal_configs(problem.chains, spec)
    configs = placers[0].configs(spec, legal) if len(placers) == 1 else legal
    search = JointSearch(problem, spec, deadline)
    usual = list(alternatives(search, spec))

    def best_of(configs: list[ParallelConfig]) -> SearchResult | None:
        given_baselines = (_within_pins(split, configs) for _, split in usual if split)
        return search.best(configs, list(filter(None, given_baselines)))

    result = best_of(configs)
    if result is None and configs != legal:
        configs, result = legal, best_of(legal)
    if result is None and (offloaded := with_offload(legal, graph, spec)):
        result = best_of(offloaded)
    if result is None:
        raise shortage(search, configs, spec)
    notes: list[str] = []
    proposals = [(placer.name, split) for placer in placers for split in placer.splits(search, result, notes)]
    proposals = [
        proposal
        for proposal in proposals
        if len(placers) == 1 or proposal[1].step_seconds <= result.best.step_seconds
    ]
    name, split = min(
        proposals, key=lambda proposal: search.preference.score(proposal[1]), default=("dp", result.best)
    )
    split = with_simplest_exchange(split)
    chosen = plan_of(split, spec, name)
    chosen.tokens_per_sample = graph.tokens_per_sample
    for index, stage in enumerate(chosen.stages):
        stage.memory = memory_parts(split, index, stage.peak_memory_bytes)
    if chosen.branched:
        check(chosen)
    bounds = (placer.bound_seconds(search, result, chosen.devices) for placer in PLACERS.values())
    chosen.lower_bound_seconds = min(split.step_seconds, *bounds)
    chosen.alternatives = [alternative for alternative, _ in usual]
    chosen.notes += notes + [CUT_SHORT] * deadline.was_hit
    chosen.notes += coupling_notes(chosen, search, spec)
    choose_speedups(chosen, split, graph, spec)
    return chosen


def _within_pins(split: Split, configs: list[ParallelConfig]) -> Split | None:
    """Returns the same split under one of the job's own configs, or None if its pins rule it out."""
    recomputes = (None, *(split.recompute[:1] if len(set(split.recompute)) == 1 else ()))
    exchanges = dict.fromkeys(
        config.exchange for config in configs if config.dims == split.candidate.config.dims
    )
    for recompute, exchange in product(recomputes, exchanges):
        if (config := replace(split.candidate.config, recompute=recompute, exchange=exchange)) in configs:
            return replace(split, candidate=replace(split.candidate, config=config))
    return None
