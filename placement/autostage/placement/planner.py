"""The one way into the placement engine."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.documents.profile import Profile
from autostage.api.hardware.topology import Topology
from autostage.api.resources.job import JobSpec
from autostage.api.resources.rules import check_spec
from autostage.api.schedule.plan_check import check
from autostage.placement.explain.alternatives import alternatives
from autostage.placement.explain.coupling import coupling_notes
from autostage.placement.explain.describe import plan_of
from autostage.placement.explain.shortage import shortage
from autostage.placement.gradients.settle import settled
from autostage.placement.placers import PLACERS
from autostage.placement.placers.interface import Brief
from autostage.placement.search.budget import Deadline
from autostage.placement.search.candidate import Split
from autostage.placement.search.joint import Findings, Search
from autostage.placement.search.problem import Problem
from autostage.placement.search.shapes import Shape, legal_shapes
from autostage.placement.speedups import choose_speedups

CUT_SHORT = "The search reached its time limit, so there may be a faster plan."


def plan(
    graph: Graph,
    topology: Topology,
    spec: JobSpec,
    time_limit_seconds: float = 30.0,
    profiles: Sequence[Profile] = (),
) -> Plan:
    """The best plan found. It is the same every time, unless the time limit cuts the search short.

    Raises `DoesNotFit` if other free devices could help, and a plain `UserError` if none could.
    """
    deadline = Deadline(time.monotonic() + time_limit_seconds)
    check_spec(spec)
    problem = Problem(graph, topology, spec.training.precision, profiles)
    placers = [PLACERS[name] for name in PLACERS if spec.parallelism.placer in ("auto", name)]
    legal = legal_shapes(problem.chains, spec)
    shapes = placers[0].shapes(spec, legal) if len(placers) == 1 else legal
    search = Search(problem, spec, deadline)
    usual = list(alternatives(search, spec))

    def best_of(shapes: list[Shape]) -> Findings | None:
        rivals = (_within_pins(split, shapes) for _, split in usual if split)
        return search.best(shapes, list(filter(None, rivals)))

    chains = best_of(shapes)
    if chains is None and shapes != legal:
        shapes, chains = legal, best_of(legal)
    if chains is None:
        raise shortage(search, shapes, spec)
    brief = Brief(search, spec, shapes, chains, notes=[])
    offers = [(placer.name, split) for placer in placers for split in placer.splits(brief)]
    offers = [
        offer for offer in offers if len(placers) == 1 or offer[1].step_seconds <= chains.best.step_seconds
    ]
    name, split = min(
        offers, key=lambda offer: search.preference.score(offer[1]), default=("dp", chains.best)
    )
    split = settled(split)
    chosen = plan_of(split, spec, name)
    if chosen.branched:
        check(chosen)
    bounds = (placer.bound_seconds(brief, chosen.devices) for placer in PLACERS.values())
    chosen.lower_bound_seconds = min(split.step_seconds, *bounds)
    chosen.alternatives = [alternative for alternative, _ in usual]
    chosen.notes += brief.notes + [CUT_SHORT] * deadline.was_hit
    chosen.notes += coupling_notes(chosen, search, spec)
    choose_speedups(chosen, split, graph, spec)
    return chosen


def _within_pins(split: Split, shapes: list[Shape]) -> Split | None:
    """The same split as one of the job's own shapes, if its pins allow it."""
    recomputes = (None, *(split.recompute[:1] if len(set(split.recompute)) == 1 else ()))
    exchanges = dict.fromkeys(shape.exchange for shape in shapes if shape[:3] == split.candidate.shape[:3])
    for recompute, exchange in product(recomputes, exchanges):
        if (shape := split.candidate.shape._replace(recompute=recompute, exchange=exchange)) in shapes:
            return replace(split, candidate=replace(split.candidate, shape=shape))
    return None
