"""Turns what `torch.export` returns into a `Program`."""

from functools import reduce
from typing import Any, cast

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from autostage.runtime.capture.analysis.aliases import Aliases, written_inputs
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.attention_masks import localise_masks
from autostage.runtime.capture.export.interleaving import interleave_passes
from autostage.runtime.capture.export.shared_biases import share_biases
from autostage.runtime.capture.program import Program, ancestors, kind, source_of, value
from autostage.runtime.capture.sizes import SymbolicSizes
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import BatchDimensions
from autostage.runtime.model.deferred_init import state_tensors
from autostage.runtime.model.masked_means import MAX_MEANS, CountGuard
from autostage.runtime.torch_private import FakeTensor

MEAN_MARKER = "masked_mean"

aten = torch.ops.aten
_CHECKS = {"_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"}


def scaled_total(total: torch.Tensor, scales: torch.Tensor, index: int) -> torch.Tensor:
    """Returns a micro-batch's part of a masked mean over the whole batch."""
    return total * scales[index]


def count_of(mean: fx.Node, program: Program) -> fx.Node:
    """Returns the count that a `scaled_total` op's scale is computed from."""
    return program.counts[cast(int, mean.args[2])]


def divided_total(total: torch.Tensor, count: torch.Tensor, floor: float, epsilon: float) -> torch.Tensor:
    """A masked mean whose count is not known ahead of the step."""
    return total * CountGuard(floor, epsilon).reciprocal(count)


def use_in_pass_counts(program: Program, counts: set[fx.Node]) -> None:
    """Makes the means with these counts divide by them in the pass, not by a total counted ahead."""
    graph, before, guards = program.loss.graph, program.counts, program.guards
    program.guards = [guard for count, guard in zip(before, guards, strict=True) if count not in counts]
    program.counts = [count for count in before if count not in counts]
    for op in graph.find_nodes(op="call_function", target=scaled_total):
        total, scales, index = op.args
        op.args = total, scales, sum(count not in counts for count in before[:index])
        if before[index] in counts:
            op.target, op.args = divided_total, (total, before[index], *guards[index])
    remaining = iter(before)
    program.counted_means = [counted and next(remaining) not in counts for counted in program.counted_means]
    program.ops = program.inputs + needed_ops(graph, program, [program.loss], effects=True)
    program.forget_order()


def lower(
    exported: ExportedProgram, model: nn.Module, example: Batch, batch: BatchDimensions, on_gpu: bool
) -> Program:
    graph = exported.graph
    loss = graph.output_node().args[0][0]
    if not isinstance(loss, fx.Node):
        raise Uncapturable("its loss is a constant")
    for node in list(graph.nodes):
        if kind(node) in _CHECKS:
            graph.erase_node(node)
        elif node.target is aten.view.default and not _is_written_view(node):
            # Another device's kernels, or a cut, may give the input other strides than it had here.
            node.target = aten.reshape.default
    inputs, state, constants, paths = _classify_inputs(exported, model)
    sizes = SymbolicSizes(graph, [value(node) for node in inputs[:-1]], example, batch)
    parameters = dict(model.named_parameters())
    trainable = {n for n, name in state.items() if name in parameters and parameters[name].requires_grad}
    program = Program([], inputs, state, constants, paths, trainable, loss, [], sizes)
    _scale_masked_means(graph, program, _read_only_buffers(graph, program, model))
    share_biases(graph)
    localise_masks(graph, program, example, on_gpu)
    interleave_passes(graph, program, model)
    program.ops = inputs + needed_ops(graph, program, [program.loss], effects=True)
    _refuse_lost_updates(graph, program)
    _refuse_transforms(program)
    return program


def _refuse_transforms(program: Program) -> None:
    """Refuses `torch.vmap` and its kin, where a traced shape hides dimensions and no op can run alone."""
    for op in program.ops:
        if str(getattr(op.target, "__module__", "")).startswith("torch._functorch"):
            raise Uncapturable(f"it uses torch.vmap or another transform of torch.func{source_of(op)}")
        held = (program.constants[node] for node in op.all_input_nodes if node in program.constants)
        if not all(isinstance(constant, torch.Tensor | fx.GraphModule) for constant in held):
            raise Uncapturable(f"{kind(op)} takes an object that is not a tensor{source_of(op)}")


def _refuse_lost_updates(graph: fx.Graph, program: Program) -> None:
    """Refuses a write to a tensor that is not a buffer, after its last use.

    The program would drop that write, and the tensor would keep its first value.
    """
    aliases, kept = Aliases(graph.nodes), set(program.ops)
    read = {
        aliases.group(node): program.attribute_paths.get(node, "a tensor")
        for node in program.constants
        if kept & set(node.users)
    }
    for node in graph.nodes:
        for target in written_inputs(node) if node.op == "call_function" and node not in kept else ():
            if path := read.get(aliases.group(target)):
                raise Uncapturable(f"{path} carries state from one pass to the next, and is not a buffer")


def needed_ops(graph: fx.Graph, program: Program, results: list[fx.Node], effects: bool) -> list[fx.Node]:
    """The ops behind `results`, in order; with `effects`, also those that update buffers or add hooks."""
    aliases = Aliases(graph.nodes)
    needed = set(results)
    groups = {aliases.group(node) for node in (*results, *(program.state if effects else ()))}
    ops = []
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node in program.sizes.expressions:
            continue
        writes = any(aliases.group(target) in groups for target in written_inputs(node))
        if node in needed or writes or (effects and kind(node) == "gradient_hook"):
            ops.append(node)
            needed.update(node.all_input_nodes)
            groups.update(map(aliases.group, node.all_input_nodes))
    return ops[::-1]


def _is_written_view(node: fx.Node) -> bool:
    """Whether the view is written to, so that a silent copy would lose the write."""
    return any(node in written_inputs(user) for user in node.users)


def _classify_inputs(
    exported: ExportedProgram, model: nn.Module
) -> tuple[list[fx.Node], dict[fx.Node, str], dict[fx.Node, Any], dict[fx.Node, str]]:
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    names = {id(tensor): name for name, tensor in state_tensors(model).items()}
    inputs, by_name, constants, paths = [], dict[str, fx.Node](), dict[fx.Node, Any](), {}
    for spec in exported.graph_signature.input_specs:
        node, path = nodes[spec.arg.name], (spec.target or "").partition(".")[2]
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
            continue
        held = attribute(model, path)
        if id(held) in names:
            node.replace_all_uses_with(by_name.setdefault(names[id(held)], node))
            continue
        constant = exported.constants.get(spec.target or "")
        if not isinstance(constant, torch.Tensor) or isinstance(constant, FakeTensor):
            raise Uncapturable(f"it uses {path or node.name}, which is neither a weight nor a plain tensor")
        constants[node] = constant.detach()
        if isinstance(held, torch.Tensor):
            paths[node] = path
    for node in exported.graph.find_nodes(op="get_attr"):
        constants[node] = attribute(exported.graph_module, str(node.target))
    return inputs, {node: name for name, node in by_name.items()}, constants, paths


def attribute(root: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


def _read_only_buffers(graph: fx.Graph, program: Program, model: nn.Module) -> set[fx.Node]:
    """Returns the buffers that no pass changes, such as class weights."""
    aliases, buffers = Aliases(graph.nodes), dict(model.named_buffers())
    written = {aliases.group(target) for node in graph.nodes for target in written_inputs(node)}
    return {
        node for node, name in program.state.items() if name in buffers and aliases.group(node) not in written
    }


def _scale_masked_means(graph: fx.Graph, program: Program, read_only: set[fx.Node]) -> None:
    used = ancestors(program.loss)
    for marker in [node for node in graph.nodes if kind(node) == MEAN_MARKER]:
        total, count = marker.args[0]
        guard = CountGuard(*marker.meta["settings"])
        counted = marker in used and _follows_from_the_batch(graph, program, count, read_only)
        for result in list(marker.users):
            result.target, result.args = divided_total, (total, count, *guard)
            if counted:
                result.target, result.args = scaled_total, (total, program.inputs[-1], len(program.counts))
        program.counts += [count] * counted
        program.guards += [guard] * counted
        program.counted_means.append(counted)
        graph.erase_node(marker)
    if len(program.counted_means) > MAX_MEANS:
        raise Uncapturable(f"its loss has more than {MAX_MEANS} means over labels")


def _follows_from_the_batch(
    graph: fx.Graph, program: Program, count: fx.Node, read_only: set[fx.Node]
) -> bool:
    """Whether the count can be computed from the batch ahead of the step.

    Any other, or a constant one, stays a plain divisor.
    """
    counting = needed_ops(graph, program, [count], effects=False)
    sources = {source for op in counting for source in op.all_input_nodes}
    draws = any(torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ()) for op in counting)
    varies = not sources.isdisjoint([*program.inputs, *program.sizes.expressions])
    return varies and not draws and sources.isdisjoint(program.state.keys() - read_only)
