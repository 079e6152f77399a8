"""The inputs of a report: a plan, and its graph and run where those are known."""

from dataclasses import dataclass, field

from autostage.api.documents.graph import Graph
from autostage.api.documents.measurements import COMMUNICATION, DATA, UPDATE, Measurements
from autostage.api.documents.plan import Plan
from autostage.api.schedule import plan_check
from autostage.api.schedule.transfer_order import refusal
from autostage.report.history import History


@dataclass
class ReportInputs:
    """All that one report shows. A graph or measurements of another plan are dropped, with a notice."""

    name: str
    plan: Plan
    graph: Graph | None = None
    measurements: Measurements | None = None
    history: History = field(default_factory=History)
    notices: list[str] = field(default_factory=list)
    """Warnings about inputs that were damaged or left out."""

    def __post_init__(self) -> None:
        _check(self.plan)
        if self.graph and not _is_graph_of(self.plan, self.graph):
            self.graph = None
            self.notices.append("The stored graph is not this plan's, and is left out.")
        if self.measurements and not _are_measurements_of(self.plan, self.measurements):
            self.measurements = None
            self.notices.append("The stored measurements are of another plan, and are left out.")
        if self.measurements and not self.history.loss.steps:
            self.history = History.of_losses(self.measurements.losses)

    @property
    def measured_step_seconds(self) -> float | None:
        return self.measurements.step_seconds if self.measurements else self.history.step_seconds


def _check(plan: Plan) -> None:
    if min(*plan.dims, plan.microbatches, plan.micro_batch_size, plan.step_seconds) <= 0:
        raise refusal("one of its counts, or its step time, is not positive")
    ranks = sorted(rank for pod in plan.pods for rank in pod.ranks)
    if len(ranks) != plan.devices or ranks != list(range(plan.devices)):
        raise refusal("its pods do not hold each rank once")
    if len(plan.replica_sizes) not in (0, plan.replicas):
        raise refusal("it has not one micro-batch size for each replica")
    plan_check.check(plan)


def _is_graph_of(plan: Plan, graph: Graph) -> bool:
    ops = list(range(len(graph.ops)))
    same = (plan.fingerprint, plan.chunks[-1].stop) == (graph.fingerprint, len(ops))
    return same and sorted(plan.op_order) in ([], ops)


def _are_measurements_of(plan: Plan, measurements: Measurements) -> bool:
    if (measurements.fingerprint, len(measurements.stages)) != (plan.fingerprint, len(plan.stages)):
        return False
    for stage, found in zip(plan.stages, measurements.stages, strict=True):
        ran, planned = {span.label for span in found.timeline} - {DATA, UPDATE, COMMUNICATION}, stage.actions
        # A pass that took no time has no span.
        if ran and not (ran.issubset(planned) and 2 * len(ran) > len(planned)):
            return False
    return len(measurements.memory_bytes) in (0, plan.devices)
