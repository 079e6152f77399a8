"""Decides, when a job is traced, how its batch may be divided in training and in evaluation."""

import math
from dataclasses import replace

from torch import nn

from autostage.api.dims import divisors
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.kernels.head_loss import head_loss
from autostage.runtime.capture.program import Program, arguments, tensors, value
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.division.experiment.runner import DivisionExperiment
from autostage.runtime.division.verdict import DivisionVerdict, by_experiment, by_graph, has_in_pass_counts

_CHEAP_ELEMENTS, _CHEAP_OPS = 2**22, 2000
_EVALUATION_ELEMENTS = 2**28


def decide_division(
    experiment: DivisionExperiment, model: nn.Module, program: Program | None
) -> DivisionVerdict:
    """Returns how the training batch may be divided. `model` is the one that was traced."""
    samples = experiment.spec.training.micro_batch_size or _affordable_samples(model, experiment.layout)
    if program and program.sizes.batch_symbol is None and has_in_pass_counts(program):
        return DivisionVerdict(
            coupling="it fixes its batch size, and divides by a count that depends on its weights"
        )
    if program is None or program.sizes.batch_symbol is None:
        return by_experiment(experiment, min(samples, 32) if experiment.layout.regular else min(samples, 8))
    dataflow = Dataflow(program)
    is_cheap = len(program.ops) <= _CHEAP_OPS and _elements_of_one_sample(dataflow) <= _CHEAP_ELEMENTS
    return by_graph(dataflow, model, experiment, samples, is_cheap)


def evaluation_batch_size(
    experiment: DivisionExperiment, layout: BatchLayout, model: nn.Module, program: Program | None
) -> int | None:
    """Returns one evaluation batch size for all plans if the evaluation loss depends on it, else None."""
    settings = experiment.spec.training
    if settings.micro_batch_size:
        return None
    experiment = replace(experiment, layout=layout, trains=False)
    if program is None:
        verdict, elements = decide_division(experiment, model, None), 0
    else:
        dataflow = Dataflow(program)
        verdict = by_graph(dataflow, model, experiment, 4, is_cheap=False)
        elements = _elements_of_one_sample(dataflow)
    if verdict.coupling:
        return settings.global_batch_size
    if not (verdict.division.power or verdict.division.rewritten):
        return None
    elements = elements or sum(weight.numel() for weight in model.parameters())
    sizes = divisors(settings.global_batch_size)
    return max(size for size in sizes if size == 1 or size * elements <= _EVALUATION_ELEMENTS)


def _affordable_samples(model: nn.Module, layout: BatchLayout) -> int:
    weights = sum(weight.numel() for weight in model.parameters())
    inputs = sum(tensor.numel() for tensor in layout.example(2).tensors) / 2
    if weights * inputs <= 2**26:
        return 32
    return 8 if weights <= 2**28 and inputs <= 2**16 else 4


def _elements_of_one_sample(dataflow: Dataflow) -> int:
    program, sizes = dataflow.program, dataflow.program.sizes
    values = sizes.values_at(2)
    made = (tensor for op in program.ops if dataflow.aliases.group(op) is op for tensor in tensors(op))
    counts = [math.prod(sizes.shape(t, values)) for t in made if all(map(sizes.is_known, t.shape))]
    for given in (arguments(op) for op in program.ops if op.target is head_loss):  # The module has logits.
        hidden, classes = value(given["hidden"]), value(given["weight"]).shape[given["transposed"]]
        if all(map(sizes.is_known, hidden.shape)):
            counts.append(math.prod(sizes.shape(hidden, values)[:-1]) * classes)
    return sum(counts) // 2
