"""From a `Training` to its `Graph`: what the trace pod does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from autostage.api.documents.graph import Graph
from autostage.api.resources.job import JobSpec
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.exporter import ForwardFailed, LossExporter
from autostage.runtime.capture.export.lowering import use_in_pass_counts
from autostage.runtime.capture.fusion.table import fuse, with_fusion
from autostage.runtime.capture.program import Program
from autostage.runtime.data.layout import BatchLayout, infer_layout
from autostage.runtime.data.samples import HOW_TO_PAD, evaluation_samples, training_samples
from autostage.runtime.division.decision import decide_division, evaluation_batch_size
from autostage.runtime.division.experiment.runner import DivisionExperiment
from autostage.runtime.division.proof.propagation import SampleFlow, non_additive_counts
from autostage.runtime.division.values.from_graph import add_formulas
from autostage.runtime.host.frame_stack import with_room_for_frames
from autostage.runtime.host.garbage import few_full_collections
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.optim import moving_average
from autostage.runtime.optim.divisibility import inspect_optimizer
from autostage.runtime.settings import require_evaluation_data
from autostage.runtime.tracer.describe import describe, describe_without_graph
from autostage.runtime.tracer.eager_check import check_forward, is_small
from autostage.runtime.tracer.limits import add_group_limits, add_limits
from autostage.runtime.tracer.module_needs import why_module_is_needed
from autostage.runtime.tracer.values import notes_of_programs, notes_without_graph
from autostage.runtime.training import Training
from autostage.runtime.weights.loading import WeightFiles

_UNKNOWN_LENGTH = 2**17
"""The samples that an evaluation set without a length is taken to have."""


def training_layout(training: Training, spec: JobSpec) -> BatchLayout:
    return infer_layout(training_samples(training, spec.training))


def evaluation_layout(training: Training, spec: JobSpec) -> BatchLayout:
    return infer_layout(evaluation_samples(training, spec.training))


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards restores each module's own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])  # It may have effects, such as taking LoRA's weights apart again.
        for module, mode in modes.items():
            module.training = mode


def trace(training: Training, spec: JobSpec) -> Graph:
    return trace_program(training, spec)[0]


@with_room_for_frames
@few_full_collections()
def trace_program(training: Training, spec: JobSpec) -> tuple[Graph, Program | None]:
    """Returns the graph and the program that it describes, which is None if the model cannot be captured."""
    require_evaluation_data(training, spec.training)
    layout = training_layout(training, spec)
    model = build_deferred(training.model, spec.training.seed).model
    optimizer = inspect_optimizer(training, spec, model)
    notes = WeightFiles(training.weights, model).notes() if training.weights is not None else []
    average_factor = moving_average.size_factor(model) if spec.training.ema_decay else 0
    program = None
    experiment = DivisionExperiment(
        training, spec, layout, lambda: build_deferred(training.model, spec.training.seed).model
    )
    try:
        graph, program = _captured(training, spec, model, experiment)
    except Uncapturable as reason:
        graph = _uncaptured(training, spec, experiment, reason)
    graph.steps = spec.training.steps if spec.training.epochs else None
    graph.optimizer_state_factor = optimizer.state_factor + average_factor
    graph.fused_update, graph.offload_reason = optimizer.fused, optimizer.offload_reason
    graph.whole_reason = graph.whole_reason or optimizer.one_stage_reason
    graph.whole_weights_reason = optimizer.whole_weights_reason or graph.whole_weights_reason
    add_limits(graph, model)
    graph.sequence_reason = add_group_limits(graph, model, spec.training) or graph.sequence_reason
    graph.notes += notes
    return graph, program


def capture(exporter: LossExporter, spec: JobSpec) -> tuple[Program, int | None]:
    """Returns the program, and the one micro-batch size that it holds for if the model fixes that."""
    program, fixed_size = _capture_loss(exporter, spec)
    size = spec.training.global_batch_size
    per_pass = bool(spec.training.micro_batch_size) or fixed_size == size
    add_formulas(program, exporter.layout, size, per_pass, trains=True)
    return program, fixed_size


@with_room_for_frames
@few_full_collections()
def _capture_loss(exporter: LossExporter, spec: JobSpec) -> tuple[Program, int | None]:
    fixed_size = None
    try:
        program = exporter.trace()
        symbol = program.sizes.batch_symbol
        general = symbol is not None and program.sizes.branch_on(symbol) is None
    except ForwardFailed:  # as with `x.view(32, -1)`
        general = False
    if not general:
        fixed_size = _likely_micro_batch_size(spec)
        program = exporter.trace(fixed_size)
    for index, dimension in (group[0] for group in exporter.layout.lengths):
        size = program.inputs[index].meta["val"].shape[dimension]
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            path = exporter.layout.example(2).paths[index]
            raise Uncapturable(
                f"{path} varies in length, but the model traces for one length only; {HOW_TO_PAD}"
            )
    if coupled := non_additive_counts(program, exporter.layout.batch_dimensions):
        use_in_pass_counts(program, coupled)
    fuse(program, spec)
    return program, fixed_size


def capture_evaluation(
    training: Training, spec: JobSpec, model: torch.nn.Module, fixed_size: int | None
) -> Program:
    """Traces the loss in eval mode. `.eval()` has no effect on a traced graph, so it needs its own."""
    if fixed_size:
        raise Uncapturable("it fixes its batch size, and evaluation must also take a short last batch")
    layout = evaluation_layout(training, spec)
    exporter = LossExporter.of_job(training, model, layout, spec)
    exporter.keeps_rows = training.compute_metrics is not None
    with evaluating(model):
        program, fixed_size = _capture_loss(exporter, spec)
    if fixed_size:
        raise Uncapturable("it fixes its batch size in evaluation")
    add_formulas(program, layout, layout.samples.length or _UNKNOWN_LENGTH, per_pass=False, trains=False)
    return program


def _likely_micro_batch_size(spec: JobSpec) -> int:
    pins, batch = spec.parallelism, spec.training.global_batch_size
    if spec.training.micro_batch_size:
        return spec.training.micro_batch_size
    share = batch // (pins.replicas or 1)
    wanted = pins.microbatches or 4 * (pins.stages or spec.max_devices)
    return max(size for size in range(1, max(1, share // wanted) + 1) if share % size == 0)


def _captured(
    training: Training, spec: JobSpec, model: torch.nn.Module, experiment: DivisionExperiment
) -> tuple[Graph, Program]:
    layout, settings, evaluation = experiment.layout, spec.training, None
    program, fixed_size = capture(LossExporter.of_job(training, model, layout, spec), spec)
    if training.eval_dataset is not None:
        evaluation = capture_evaluation(training, with_fusion(spec, program.is_fused), model, fixed_size)
    if fixed_size and len(program.counts) >= fixed_size:
        raise Uncapturable("it fixes its batch size, and may take a mean over each sample's labels")
    verdict = decide_division(experiment, model, program)
    flow = SampleFlow() if settings.micro_batch_size else verdict.flow or SampleFlow()
    on_cpu = spec.devices.type == "cpu"
    graph = describe(program, model, layout, fixed_size, on_cpu, flow, settings.global_batch_size)
    verdict.write_into(graph)
    traces = [(program, layout)]
    if evaluation:
        layout = evaluation_layout(training, spec)
        traces.append((evaluation, layout))
        graph.evaluation_batch_size = evaluation_batch_size(experiment, layout, model, evaluation)
    is_unasked = graph.fused and settings.fuse is None
    if is_unasked and (reason := why_module_is_needed(training, spec, model, graph, traces)):
        graph, program = _captured(training, with_fusion(spec, False), experiment.build(), experiment)
        graph.notes.append(f"No ops are fused, because {reason:.500}; training.fuse: true fuses them anyway.")
        return graph, program
    graph.notes += notes_of_programs(experiment, program, evaluation)
    if fixed_size and not settings.micro_batch_size:
        graph.notes.append(
            f"The model fixes its batch size, so a pipeline uses micro-batches of {fixed_size}; "
            "training.microBatchSize chooses another size."
        )
    return graph, program


def _uncaptured(
    training: Training, spec: JobSpec, experiment: DivisionExperiment, reason: Uncapturable
) -> Graph:
    model, layout = experiment.build(), experiment.layout  # a new model, as tracing changed the first
    graph = describe_without_graph(model, layout, str(reason), spec.training.precision)
    if isinstance(reason, ForwardFailed) and is_small(model):
        check_forward(training, spec, model, layout)
    decide_division(experiment, model, None).write_into(graph)
    evaluation = None if training.eval_dataset is None else evaluation_layout(training, spec)
    if evaluation:
        graph.evaluation_batch_size = evaluation_batch_size(experiment, evaluation, model, None)
    graph.notes += notes_without_graph(experiment, evaluation)
    return graph
