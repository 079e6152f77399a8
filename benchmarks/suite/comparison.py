"""One model on one cluster: the plan and the baselines, under the planner's costs and under wrong ones."""

from dataclasses import dataclass, field
from functools import lru_cache

from autostage import placement
from autostage.api.documents.plan import Plan
from autostage.api.hardware.topology import Topology
from autostage.placement.candidates.problem import Problem
from benchmarks.rehearsal.verdict import in_words
from benchmarks.suite.baselines import Tuned, Tuner, runs_of
from benchmarks.suite.clusters import CLUSTERS
from benchmarks.suite.graphs import graph_of
from benchmarks.suite.models import SUITE
from benchmarks.suite.perturbation import perturbed_graph, perturbed_topology

_TIME_LIMIT_SECONDS = 600
"""Never reached, so that the figures do not depend on how busy the machine is."""


@dataclass
class Outcome:
    """The plan and the tuned baselines for one model on one cluster."""

    model: str
    cluster: str
    baselines: dict[str, Tuned]
    plan: str = "nothing fits"
    step_seconds: float | None = None
    lower_bound_seconds: float | None = None
    perturbed_ratios: list[float] = field(default_factory=list)
    """For each seed, against whichever family's tuned setup is then the fastest."""

    @property
    def best_family(self) -> str:
        return min(self.baselines, key=lambda family: self.baselines[family].step_seconds)

    @property
    def ratio(self) -> float:
        """Above 1 where the plan is faster, and 0 where only a baseline fits."""
        return self.baselines[self.best_family].step_seconds / (self.step_seconds or float("inf"))


@lru_cache(maxsize=8)
def _model(name: str, seed: int | None) -> Problem:
    """Returns the model's problem without a cluster, so that all clusters share its cost tables."""
    graph = graph_of(name, SUITE[name]) if seed is None else perturbed_graph(_model(name, None).graph, seed)
    return Problem(graph, Topology(device_type="gpu", nodes=[]), SUITE[name].spec(1).training.precision)


def compare(model: str, cluster: str, seeds: int) -> Outcome:
    topology = CLUSTERS[cluster].topology
    spec = SUITE[model].spec(sum(node.free_devices for node in topology.nodes))
    problem = _model(model, None).on(topology)
    outcome = Outcome(model, cluster, Tuner(problem, spec.training.global_batch_size).best())
    try:
        plan = placement.plan(problem.graph, topology, spec, _TIME_LIMIT_SECONDS)
    except placement.DoesNotFit:
        return outcome
    # The plan is judged as a baseline is, not by the figure that it carries.
    split = problem.split_of(plan)
    if not split.fits:
        raise AssertionError(f"the plan for {model} on {cluster} does not fit: {_describe(plan)}")
    outcome.plan, outcome.step_seconds = _describe(plan), split.step_seconds
    outcome.lower_bound_seconds = plan.lower_bound_seconds
    for seed in range(seeds if outcome.baselines else 0):
        wrong = _model(model, seed).on(perturbed_topology(topology, seed))
        fastest = min(tuned.setup.on(wrong).step_seconds for tuned in outcome.baselines.values())
        outcome.perturbed_ratios.append(fastest / wrong.split_of(plan).step_seconds)
    return outcome


def _describe(plan: Plan) -> str:
    stages = ["+".join(stage.nodes) + " (recompute)" * stage.recompute for stage in plan.stages]
    return f"{in_words(plan)}, {len(plan.pods)} pods on {runs_of(stages)}"
