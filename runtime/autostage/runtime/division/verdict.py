"""Weighs the proof from a model's graph and the experiment, and says how its batch may be divided."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from torch import fx, nn

from autostage.api.documents.division import Division
from autostage.api.documents.graph import Graph
from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.lowering import divided_total
from autostage.runtime.capture.program import (
    USER_CODE,
    Program,
    ancestors,
    is_training_norm,
    kind,
    source_of,
    training_norms,
)
from autostage.runtime.division.exchange.running_statistics import COUNTER, statistics_of
from autostage.runtime.division.experiment.comparison import ExperimentResult, Inconclusive
from autostage.runtime.division.experiment.runner import DivisionExperiment
from autostage.runtime.division.proof.powers import power_of_loss
from autostage.runtime.division.proof.propagation import SampleFlow, propagate


@dataclass
class DivisionVerdict:
    """How a job's batch may be divided, and the reasons for any limits. It is written into the `Graph`."""

    division: Division = field(default_factory=Division)
    coupling: str | None = None
    sequence: str | None = None
    smallest_part: int = 1
    written_weight: str | None = None
    flow: SampleFlow | None = None
    """The exchanges that replicas must make, if any."""

    def write_into(self, graph: Graph) -> None:
        graph.division = self.division
        graph.coupling_reason = self.coupling and self.coupling[:2000]
        graph.sequence_reason = self.sequence and self.sequence[:2000]
        graph.min_micro_batch_size = max(graph.min_micro_batch_size, self.smallest_part)
        if self.written_weight and not graph.whole_weights_reason:
            graph.whole_weights_reason = f"each pass writes to {self.written_weight}"


def by_experiment(experiment: DivisionExperiment, samples: int) -> DivisionVerdict:
    """Decides by experiment alone, for a model without a graph or whose graph fixes the batch size."""
    try:
        return _of_result(experiment.run(samples))
    except Inconclusive as failure:
        return DivisionVerdict(coupling=f"its samples cannot be shown to be independent, because {failure}")


def _of_result(result: ExperimentResult) -> DivisionVerdict:
    state, has_norms = result.state_of_samples or result.state, result.norm_line is not None
    sequence = state and f"each pass updates {state}{' from its samples' * bool(result.state_of_samples)}"
    norms = f"BatchNorm normalises over the batch{result.norm_line}" if has_norms else None
    coupling = result.coupling or sequence or norms
    division = Division()
    if not (result.coupling or result.state_of_samples):
        division = Division(
            power=result.power,
            over_replicas=bool(coupling),
            syncs_norms=has_norms,
            exchanges=has_norms,
            has_means=result.has_means,
            plain_means=result.plain_means,
        )
    sequence = sequence or (result.written and f"a pass writes to {result.written}")
    return DivisionVerdict(division, coupling, sequence, result.smallest_part, result.writes_weights)


def by_graph(
    dataflow: Dataflow, model: nn.Module, experiment: DivisionExperiment, samples: int, is_cheap: bool
) -> DivisionVerdict:
    """Decides from the graph. An experiment checks what is not proven, and a proof too if it `is_cheap`."""
    program, layout = dataflow.program, experiment.layout
    flow = propagate(dataflow, layout.batch_dimensions)
    verdict = _of_flow(dataflow, flow, model)
    is_coupled = any(coupling.is_certain and coupling.op not in flow.norms for coupling in flow.couplings)
    has_doubts = any(not coupling.is_certain for coupling in flow.couplings)
    collates_parts = layout.samples.collate_fn is not None and not layout.sliceable
    if not verdict.division.rewritten and not flow.obstacle:
        return _checked(verdict, experiment) if is_cheap or collates_parts else verdict
    result = None
    may_clear = has_doubts and not is_coupled and not (has_in_pass_counts(program) or verdict.sequence)
    runs_user_code = any(kind(op) in USER_CODE for op in program.ops)
    if may_clear or runs_user_code:
        with suppress(Inconclusive):
            result = experiment.run(samples)
    if result and may_clear and not (result.coupling or result.state_of_samples or result.plain_means):
        cleared = _of_result(result)
        cleared.coupling = cleared.coupling or _first_write(dataflow, set())
        cleared.division.over_replicas = bool(cleared.coupling)
        cleared.sequence, cleared.flow = verdict.sequence or cleared.sequence, SampleFlow(norms=flow.norms)
        return cleared
    # A part's gradients are larger than the whole batch's until they are averaged.
    if runs_user_code and not (result and result.is_linear_backwards):
        return _one_replica(verdict, result.coupling if result else verdict.coupling)
    if collates_parts and (layout.lengths or not layout.varying_extras):
        return _one_replica(
            verdict, verdict.coupling or "Training.collate_fn's result cannot be sliced by sample"
        )
    return verdict


def has_in_pass_counts(program: Program) -> bool:
    """Whether a mean divides by a count that varies and is not known ahead, so that no rank can weight it."""
    means = (op for op in program.ops if op.target is divided_total and op not in program.side_ops)
    counts = (op.all_input_nodes[-1] for op in means)
    return not ancestors(*counts).isdisjoint(program.inputs)


def _checked(proof: DivisionVerdict, experiment: DivisionExperiment) -> DivisionVerdict:
    """Checks a proof by experiment.

    The graph does not show a collate_fn, a branch for a batch of one, or a write that the tracer lost.
    """
    powers, experiment = (proof.division.power,), replace(experiment, is_proven=True)
    try:
        result = experiment.run(4, powers, may_run_long=False)
        if result.coupling and experiment.spec.training.global_batch_size >= 4:
            result = replace(experiment, smallest_part=2).run(4, powers, may_run_long=False)
    except Inconclusive:
        return proof
    if (state := result.state_of_samples or result.state) and not proof.sequence:
        raise Uncapturable(f"each pass updates {state} in a way that no op shows")
    if result.coupling:
        return _of_result(result)
    proof.smallest_part = result.smallest_part
    return proof


def _one_replica(verdict: DivisionVerdict, reason: str | None) -> DivisionVerdict:
    verdict.division, verdict.coupling, verdict.flow = Division(), reason, None
    return verdict


def _of_flow(dataflow: Dataflow, flow: SampleFlow, model: nn.Module) -> DivisionVerdict:
    couplings = sorted(flow.couplings, key=lambda c: (not c.is_certain, c.op in flow.norms))
    coupling = str(couplings[0]) if couplings else _first_write(dataflow, set())
    verdict = DivisionVerdict(coupling=coupling)
    verdict.sequence = _first_write(dataflow, _plain_statistics(dataflow, model))
    weights = dict(model.named_parameters())
    written = (name for node, name in dataflow.program.state.items() if dataflow.is_written_from(node, 0))
    verdict.written_weight = next((name for name in written if name in weights), None)
    if flow.obstacle:
        cause = coupling or "its samples are coupled"
        verdict.coupling = f"{cause}; replicas cannot exchange it, because {flow.obstacle}"
        return verdict
    has_other_norms = flow.norms and training_norms(dataflow.program) != flow.norms
    power = None if flow.conversions or has_other_norms else power_of_loss(dataflow, flow)
    verdict.division = Division(
        power=power or 0,
        rewritten=power is None,
        over_replicas=bool(coupling),
        syncs_norms=bool(flow.norms),
        exchanges=bool(flow.couplings),
    )
    verdict.flow = flow if flow.couplings else None
    return verdict


def _first_write(dataflow: Dataflow, ignored: set[str]) -> str | None:
    group, program = dataflow.aliases.group, dataflow.program
    held = {group(node): name for node, name in program.state.items() if name not in ignored}
    held |= {group(node): path for node, path in program.attribute_paths.items()}
    for op in program.ops:
        for target in written_inputs(op):
            if name := held.get(group(target)):
                return f"each pass updates {name}{source_of(op)}"
    return None


def _plain_statistics(dataflow: Dataflow, model: nn.Module) -> set[str]:
    """Returns the BatchNorm statistics that only their layer touches, which `RunningStatistics` can chain."""
    statistics, used = statistics_of(model), ancestors(dataflow.program.loss)

    def is_own(op: fx.Node, name: str) -> bool:
        return op not in used if name.endswith(COUNTER) else is_training_norm(op)

    return {
        name
        for node, name in dataflow.program.state.items()
        if name in statistics and all(is_own(op, name) for op in node.users if op in dataflow.program.index)
    }
