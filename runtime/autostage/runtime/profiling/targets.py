"""What there is to time in a model: one op of each class, or without a graph the whole model."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import fx

from autostage.api.documents.graph import Graph, Op, Scaled
from autostage.api.resources.job import JobSpec, Precision
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.costs.op_classes import gradient_counts
from autostage.runtime.capture.export.exporter import autocast, checked_loss
from autostage.runtime.capture.program import Program
from autostage.runtime.capture.regions import within_regions
from autostage.runtime.model.deferred_init import build_materialized
from autostage.runtime.profiling.operands import OperandPool, operands
from autostage.runtime.profiling.trials import TimingTarget
from autostage.runtime.timing.stopwatch import spare_bytes, timed
from autostage.runtime.torch_private import tree_leaves
from autostage.runtime.tracer.trace import training_layout
from autostage.runtime.training import Training

# FLOPs and bytes in a second, for a core and for a GPU. They only share the budget out.
_RATES = {"cpu": (7e10, 1e10), "cuda": (3e13, 1e12)}
_LEAST_SECONDS = 2e-4


def op_targets(
    graph: Graph, program: Program, precision: Precision, sizes: Sequence[int], device: torch.device
) -> list[TimingTarget]:
    """Returns a target for each class of op, those with the largest share of a step first."""
    runner, spare = _OpRunner(program, precision, device), spare_bytes(device)
    counts = Counter(op.timing for op in graph.ops)
    examples = {op.timing: index for index, op in enumerate(graph.ops) if op.timing is not None}

    def held_bytes(op: Op, size: int) -> int:
        values = sum(_at(graph.ops[source].output_bytes, size) for source in op.inputs)
        weights = sum(graph.parameters[index].size_bytes for index in op.parameters)
        return 2 * (values + weights + _at(op.output_bytes, size)) + _at(op.saved_bytes, size)

    targets = []
    for key, index in examples.items():
        op = graph.ops[index]
        guesses = {size: _guess(op, size, device) for size in sizes if held_bytes(op, size) <= spare}
        targets.append(TimingTarget(key, partial(runner.run, program.ops[index]), guesses))
    return sorted(
        targets, key=lambda s: -counts[s.key] * _guess(graph.ops[examples[s.key]], sizes[-1], device)
    )


def model_targets(
    graph: Graph, training: Training, spec: JobSpec, sizes: Sequence[int], device: torch.device
) -> list[TimingTarget]:
    """Returns the whole model as one target, or nothing if it may not fit in memory."""
    (op,) = graph.ops
    spare = spare_bytes(device) - 2 * sum(parameter.size_bytes for parameter in graph.parameters)
    guesses = {size: _guess(op, size, device) for size in sizes if _at(op.saved_bytes, size) <= spare}
    layout = training_layout(training, spec)
    # The estimates count tokens, and say nothing about what a model makes of images or signals.
    unknown = any(tensor.is_floating_point() and tensor.ndim > 2 for tensor in layout.example(2).tensors)
    if not guesses or op.timing is None or unknown:
        return []
    model = build_materialized(training.model, spec.training.seed).to(device)

    def run(size: int) -> tuple[float, float]:
        batch = layout.example(size).to(device).rebuild()
        with autocast(spec.training.precision, device.type):
            forward, loss = timed(device, lambda: checked_loss(training.compute_loss(model, batch)))
        backward, _ = timed(device, loss.backward)
        model.zero_grad()
        return forward, backward

    return [TimingTarget(op.timing, run, guesses)]


class _OpRunner:
    """Times one op forwards and backwards on random operands."""

    def __init__(self, program: Program, precision: Precision, device: torch.device) -> None:
        self._dataflow, self._precision, self._device = Dataflow(program), precision, device
        self._gradients, self._pool = gradient_counts(self._dataflow), OperandPool(device)
        self._nothing = torch.zeros((), device=device, requires_grad=True)

    def run(self, op: fx.Node, size: int) -> tuple[float, float]:
        device, target = self._device, op.target
        assert callable(target)
        if "regions" in op.meta:
            target = within_regions(op, target, device)
        values = self._dataflow.program.sizes.values_at(size)
        args, kwargs, receivers = operands(self._dataflow, op, values, self._pool)
        with autocast(self._precision, device.type):
            forward, result = timed(device, lambda: target(*args, **kwargs))
        forward -= timed(device, lambda: None)[0]
        outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
        if not outputs:
            return forward, 0.0
        # Autograd adds up one gradient for each reader, and that work belongs to no other op.
        outputs *= self._gradients[op]
        gradients = [self._pool.take(t.shape, t.stride(), t.dtype) for t in outputs]
        # Starting autograd costs more than a small op, and a real pass pays for it once.
        start = partial(torch.autograd.grad, [self._nothing], [self._nothing], [self._nothing.detach()])
        start()
        backward, _ = timed(
            device, partial(torch.autograd.grad, outputs, receivers, gradients, allow_unused=True)
        )
        return forward, backward - timed(device, start)[0]


def _at(amount: Scaled, size: int) -> int:
    return amount[0] + size * amount[1]


def _guess(op: Op, size: int, device: torch.device) -> float:
    threads = torch.get_num_threads() ** 0.8 if device.type == "cpu" else 1
    flops_per_second, bytes_per_second = _RATES[device.type]
    flops = _at(op.flops, size) + _at(op.backward_flops, size)
    traffic = _at(op.bytes_moved, size) + _at(op.backward_bytes_moved, size)
    return (flops / flops_per_second + traffic / bytes_per_second) / threads + _LEAST_SECONDS
