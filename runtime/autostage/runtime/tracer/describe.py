"""Writes a model down as the `Graph` that the planner reads."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from autostage.api.documents.graph import Graph, Op, Parameter, Scaled, ShardingUnit, TensorBlock
from autostage.api.resources.job import Precision
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import has_side_effects, hidden_dependencies, is_custom
from autostage.runtime.capture.analysis.sharding_units import sharding_units
from autostage.runtime.capture.analysis.tensor_blocks import TensorParallelBlock, find_tensor_blocks
from autostage.runtime.capture.costs.op_classes import timing_classes
from autostage.runtime.capture.costs.op_costs import CostCounter
from autostage.runtime.capture.costs.op_memory import MemoryCounter
from autostage.runtime.capture.program import Program, arguments, kind, module_path, tensors
from autostage.runtime.compile.toolchain import lacks_tools
from autostage.runtime.data.layout import BatchLayout
from autostage.runtime.division.proof.axes import SampleAxes
from autostage.runtime.division.proof.propagation import SampleFlow
from autostage.runtime.division.proof.traffic import exchanges_of
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.tracer.describe_experts import describe_experts
from autostage.runtime.tracer.describe_tokens import describe_tokens

NO_GRAPH_FINGERPRINT = "whole"

_MEASURED_AT = (8, 16)


def describe(
    program: Program,
    model: nn.Module,
    layout: BatchLayout,
    fixed_batch_size: int | None,
    on_cpu: bool,
    flow: SampleFlow,
    batch_size: int,
) -> Graph:
    """Returns the `Graph` of a traced program.

    The ops that `flow` runs on the whole batch are costed for `batch_size`, whatever the micro-batch.
    """
    dataflow, blocks = Dataflow(program), find_tensor_blocks(program)
    longest, scanned_all = layout.scan_lengths()
    *points, whole_batch = (
        program.sizes.values_at(size, zip(layout.lengths, longest, strict=True))
        for size in (*_MEASURED_AT, batch_size)
    )
    points += [whole_batch] * bool(flow.whole)
    counters = [CostCounter(dataflow, values, on_cpu) for values in points]
    memories = [
        MemoryCounter(dataflow, blocks, values, counter.shape, on_cpu)
        for values, counter in zip(points, counters, strict=True)
    ]
    divided = {program.state[weight] for block in blocks for weight in block.weights}
    parameters = _parameters(model, divided)
    position = {parameter.name: index for index, parameter in enumerate(parameters)}
    for weight, name in program.state.items():
        parameter = parameters[position[name]]
        parameter.bf16_copy = any(
            dataflow.reads_copy(op, weight) for op in weight.users if op in program.index
        )
        parameter.only_in_bf16 = weight in dataflow.only_in_bf16
    block_of = {op: index for index, block in enumerate(blocks) for op in block.ops}
    cuts, after, timings = set(dataflow.legal_cuts), hidden_dependencies(dataflow), timing_classes(program)
    for op in flow.whole.intersection(program.ops):  # The stages at a cut expect a micro-batch's shapes.
        if any(map(SampleAxes(program.sizes).growing, tensors(op))):
            cuts -= set(range(program.index[op] + 1, program.last_use.get(op, 0) + 1))
    ops = [
        Op(
            name=op.name[:200],
            kind=kind(op),
            module=module_path(op)[:500],
            inputs=[program.index[source] for source in op.all_input_nodes if source in program.index],
            after=after[index],
            overwrites=[program.index[changed] for changed in dataflow.overwrites[index]],
            parameters=[position[program.state[n]] for n in op.all_input_nodes if n in program.state],
            needs_grad=op in dataflow.needs_grad,
            cut_after=index + 1 in cuts,
            tensor_block=block_of.get(op),
            timing=timings[index],
            fp32_product=counters[0].is_fp32_product(op),
            serial_traffic=counters[0].has_serial_traffic(op),
            **_scaled([asdict(counter.cost(op)) for counter in counters], fixed_batch_size, op in flow.whole),
            **_scaled(
                [asdict(counter.memory(op)) for counter in memories], fixed_batch_size, op in flow.whole
            ),
            **exchanges_of(op, flow, program.sizes, whole_batch),
        )
        for index, op in enumerate(program.ops)
    ]
    # Alone in a batch, a sample loses its batch dimension to squeeze().
    needs_two = any(kind(op) == "squeeze" and "dim" not in arguments(op) for op in program.ops)
    notes = [] if scanned_all else [f"Memory is planned for lengths up to {longest}; not all data was read."]
    graph = Graph(
        fingerprint=program.fingerprint,
        fused=program.is_fused,
        ops=ops,
        parameters=parameters,
        sharding_units=_sharding_units(model, dataflow, parameters),
        **_scaled([{"cached_bytes": counter.cached_bytes} for counter in memories], fixed_batch_size),
        tensor_blocks=[_tensor_block(dataflow, block, ops) for block in blocks],
        tensor_limit=math.gcd(*(block.limit for block in blocks)) or 1,
        min_micro_batch_size=2 if needs_two else 1,
        fixed_micro_batch_size=fixed_batch_size,
        uneven_replicas=not fixed_batch_size,
        compiles_safely=not (
            lacks_tools(on_cpu)
            or fixed_batch_size
            or (layout.lengths and on_cpu)
            or any(is_custom(op) or has_side_effects(op) for op in program.ops)
        ),
        notes=notes,
    )

    def scaled(amount_of: Callable[[CostCounter], int]) -> Scaled:
        amount: Scaled = _scaled([{"": amount_of(counter)} for counter in counters], fixed_batch_size)[""]
        return amount

    describe_tokens(graph, dataflow, scaled)
    describe_experts(graph, dataflow, scaled)
    return graph


def describe_without_graph(model: nn.Module, layout: BatchLayout, reason: str, precision: Precision) -> Graph:
    """Returns a one-op `Graph` with rough costs, taking each weight to be used once for each token."""
    parameters = _parameters(model, set())
    for parameter, weight in zip(parameters, state_tensors(model).values(), strict=True):
        parameter.bf16_copy = precision == "bf16" and weight.ndim > 1 and weight.dtype == torch.float32
    example = layout.example(2).tensors
    tokens = max((t.numel() // 2 for t in example if not t.is_floating_point()), default=1)
    weight_bytes = sum(parameter.size_bytes for parameter in parameters)
    flops = 2 * max(tokens, 1) * sum(parameter.elements for parameter in parameters)
    widths = sum(min(p.shape) * p.element_size() for p in model.parameters() if p.ndim > 1)
    activations = 4 * (tokens * widths + sum(tensor.nbytes for tensor in example))
    op = Op(
        name="model",
        kind="module",
        parameters=list(range(len(parameters))),
        flops=(0, flops),
        bytes_moved=(weight_bytes, activations),
        backward_flops=(0, 2 * flops),
        backward_bytes_moved=(2 * weight_bytes, 2 * activations),
        saved_bytes=(0, activations),
        needs_grad=True,
    )
    return Graph(
        fingerprint=NO_GRAPH_FINGERPRINT,
        ops=[op],
        parameters=parameters,
        sharding_units=_sharding_units(model, None, parameters),
        whole_reason=reason[:2000],
        notes=["Without a graph, the predicted time and memory are rough."],
    )


def _parameters(model: nn.Module, divided: set[str]) -> list[Parameter]:
    return [
        Parameter(
            name=name,
            elements=tensor.numel(),
            size_bytes=_stored_bytes(tensor),
            shape=list(tensor.shape),
            trainable=tensor.requires_grad,
            tensor_sharded=name in divided,
        )
        for name, tensor in state_tensors(model).items()
    ]


def _stored_bytes(tensor: torch.Tensor) -> int:
    if tensor.layout == torch.strided:
        return tensor.nbytes
    return tensor.to_sparse().coalesce().values().numel() * (tensor.itemsize + 8 * tensor.ndim)


def _sharding_units(
    model: nn.Module, dataflow: Dataflow | None, parameters: list[Parameter]
) -> list[ShardingUnit]:
    position = {parameter.name: index for index, parameter in enumerate(parameters)}
    return [
        ShardingUnit(
            path=unit.path[:500],
            parameters=[position[name] for name in unit.weights],
            in_bf16=unit.in_bf16,
            stays_gathered=unit.stays_gathered,
        )
        for unit in sharding_units(model, dataflow)
    ]


def _tensor_block(dataflow: Dataflow, block: TensorParallelBlock, ops: list[Op]) -> TensorBlock:
    """Returns the bytes that a block all-reduces: its rows' outputs, and the gradients of its inputs."""
    index = dataflow.program.index
    readers = (*block.values, *block.heads)
    read = {source for op in readers for source in op.all_input_nodes if source not in block.values}
    entering = [node for node in read if node in dataflow.needs_grad and node in index]
    return TensorBlock(
        reduced_bytes=_total([ops[index[row]].output_bytes for row in (*block.rows, *block.heads)]),
        returned_bytes=_total([ops[index[node]].cut_bytes for node in entering]),
    )


def _total(amounts: list[Scaled]) -> Scaled:
    return sum(fixed for fixed, _ in amounts), sum(per_sample for _, per_sample in amounts)


def _scaled(
    measured: list[dict[str, int | None]], fixed_batch_size: int | None, is_whole: bool = False
) -> dict[str, Any]:
    """An op's amounts as (fixed, per sample), from the line through two batch sizes."""
    if is_whole:
        return {key: (amount, 0) for key, amount in measured[-1].items() if amount is not None}
    (first, second), scaled = _MEASURED_AT, dict[str, Scaled]()
    for key, small in measured[0].items():
        if small is None:
            continue
        slope = max(0, (measured[1][key] or 0) - small) // (second - first)
        scaled[key] = (
            (0, small // fixed_batch_size) if fixed_batch_size else (max(0, small - first * slope), slope)
        )
    return scaled
