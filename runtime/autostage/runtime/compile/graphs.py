"""Decides which ops of a traced fragment are compiled together, and which stay as they are.

Subgraphs end where layers do. Equal layers are then compiled once, and a backward pass hands over each
layer's weight gradients as it goes, so that their exchange overlaps with it.
"""

from collections import Counter
from itertools import groupby

import torch
from torch import fx, nn

from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.export.lowering import divided_total, scaled_total
from autostage.runtime.capture.fused_op import traits_of
from autostage.runtime.capture.program import (
    ATTENTION_MASK,
    RECURRENT,
    arguments,
    kind,
    module_paths,
    tensors,
    value,
)
from autostage.runtime.capture.sizes import SYMBOLIC
from autostage.runtime.compile.compiler import Compiler
from autostage.runtime.compile.subgraphs import FragmentGraph, Subgraph, SubgraphSequence
from autostage.runtime.torch_private import is_aten_op

_MIN_LAYER_OPS = 8
"""A layer with fewer ops is compiled together with its neighbours."""
_MAX_OPS = 400


def compiled_graph(compiler: Compiler, fragment: FragmentGraph) -> SubgraphSequence:
    subgraphs = [Subgraph(nodes) for nodes in _partition(fragment)]
    compile_subgraphs(compiler, fragment, subgraphs)
    return SubgraphSequence(fragment.graph, subgraphs)


def compile_subgraphs(compiler: Compiler, fragment: FragmentGraph, subgraphs: list[Subgraph]) -> None:
    eager_kinds = {
        kind(op)
        for node, op in fragment.origins.items()
        if node.target is op.target and not traits_of(op.target) and _must_run_eagerly(fragment, op)
    }
    if (eager_kinds := eager_kinds - {ATTENTION_MASK}) and not compiler.is_optional:
        compiler.note(f"these ops run eagerly: {', '.join(sorted(eager_kinds)):.200}")
    program, group = fragment.dataflow.program, fragment.dataflow.aliases.group
    # A later fragment writes to copies of what it gets.
    own = (fragment.origins[node] for node in fragment.calls if node in fragment.origins)
    last_write = {group(target): program.index[op] for op in own for target in written_inputs(op)}
    for subgraph in subgraphs:
        if not all(is_plain(fragment, node) for node in subgraph.nodes):
            continue
        ops = [fragment.origins[node] for node in subgraph.nodes]
        if not _can_fuse(fragment, ops):
            continue
        # Compiled, its gradient is summed in no fixed order, and a tensor group's copies would drift apart.
        if compiler.is_optional and any(kind(op) == "embedding" for op in ops):
            continue
        name = next(filter(None, map(_layer, ops)), f"the part from op {ops[0].name} on")
        if _shares_effects(fragment, subgraph, ops, last_write):
            compiler.note(f"{name} runs eagerly: other ops hook its values, or write to them")
            continue
        module = _canonical_module(fragment, subgraph)
        traced = (tensors(fragment.origins[node]) for node in subgraph.inputs if node in fragment.origins)
        types = [(tensor.shape, tensor.dtype) for group in traced for tensor in group]
        changed = {group(target) for op in ops for target in written_inputs(op)}
        sources = enumerate(map(fragment.origins.get, subgraph.inputs))
        written = [at for at, op in sources if changed and (op is None or group(op) in changed)]
        subgraph.function = compiler.shared(f"{module.code}{types}", name, module.forward, written)


def is_plain(fragment: FragmentGraph, node: fx.Node) -> bool:
    """Whether the node is one of torch's own ops, as traced, with sizes that are known before it runs."""
    op = fragment.origins.get(node)
    return (
        op is not None
        and (node.target is op.target or is_aten_op(node.target))
        and not _must_run_eagerly(fragment, op)
    )


def _must_run_eagerly(fragment: FragmentGraph, op: fx.Node) -> bool:
    if op.op != "call_function":
        return False
    builtin = op.target in (scaled_total, divided_total) or getattr(op.target, "__module__", "") in (
        "_operator",
        "math",
    )
    if not (builtin or _is_traceable_fused_op(op)) and getattr(op.target, "namespace", None) not in (
        "aten",
        "prims",
    ):
        return True
    touched = (op, *op.all_input_nodes)
    held = [tensor for node in touched for tensor in tensors(node)]
    sizes = [size for tensor in held for size in tensor.shape]
    sizes += [value(node) for node in touched if isinstance(value(node), SYMBOLIC)]
    return (
        kind(op) in RECURRENT  # torch would unroll it, in code that is slow both to compile and to run.
        or bool(arguments(op).get("sparse"))
        or any(tensor.layout != torch.strided for tensor in held)
        or not all(map(fragment.dataflow.program.sizes.is_known, sizes))
    )


def _is_traceable_fused_op(op: fx.Node) -> bool:
    traits = traits_of(op.target)
    return traits is not None and traits.compiles


def _partition(fragment: FragmentGraph) -> list[list[fx.Node]]:
    """Splits the fragment's ops into subgraphs, at layer boundaries and around the ops that run eagerly."""
    calls, dataflow = fragment.calls, fragment.dataflow
    layers = [_layer(fragment.origins[node]) if node in fragment.origins else "" for node in calls]
    sizes = Counter(filter(None, layers))
    runs: list[list[fx.Node]] = []
    for plain, members in groupby(range(len(calls)), lambda at: is_plain(fragment, calls[at])):
        runs.append([])
        written_until = -1
        for at in members:
            node, op = calls[at], fragment.origins.get(calls[at])
            if plain and op and runs[-1]:
                pair = layers[at - 1 : at + 1]
                new_layer = pair[0] != pair[1] and max(sizes[layer] for layer in pair) >= _MIN_LAYER_OPS
                wanted = new_layer or len(runs[-1]) >= _MAX_OPS
                if _is_hooked(fragment, runs[-1][-1]) or (
                    wanted and written_until < dataflow.program.index[op]
                ):
                    runs.append([])
            runs[-1].append(node)
            for touched in (op, *op.all_input_nodes) if op else ():
                written_until = max(
                    written_until, dataflow.last_write.get(dataflow.aliases.group(touched), -1)
                )
    return runs


def _layer(op: fx.Node) -> str:
    return next((path for path in module_paths(op) if path.rpartition(".")[2].isdigit()), "")


def _is_hooked(fragment: FragmentGraph, node: fx.Node) -> bool:
    return any(kind(fragment.origins.get(user, user)) == "gradient_hook" for user in node.users)


def _can_fuse(fragment: FragmentGraph, ops: list[fx.Node]) -> bool:
    """Whether the ops are worth compiling.

    A call of compiled code costs more than one op does, or any number of views. A fused op stands for
    several.
    """
    group = fragment.dataflow.aliases.group
    views = [op for op in ops if not written_inputs(op) and group(op) in map(group, op.all_input_nodes)]
    return len(ops) - len(views) > 1 or any(map(_is_traceable_fused_op, ops))


def _shares_effects(
    fragment: FragmentGraph, subgraph: Subgraph, ops: list[fx.Node], last_write: dict[fx.Node, int]
) -> bool:
    """Whether a hook or a write outside the subgraph touches its values.

    Compiled code may save any of its values for the backward pass, and hides the gradients inside it.
    """
    dataflow, own = fragment.dataflow, set(subgraph.nodes)
    if any(_is_hooked(fragment, node) and not own.isdisjoint(node.users) for node in subgraph.nodes):
        return True
    indices = {dataflow.program.index[op] for op in ops}
    groups = {dataflow.aliases.group(node) for op in ops for node in (op, *op.all_input_nodes)}
    last_writes = {last_write.get(group, -1) for group in groups}
    return max(last_writes - indices, default=-1) > min(indices)


def _canonical_module(fragment: FragmentGraph, subgraph: Subgraph) -> fx.GraphModule:
    """Returns the subgraph without its ops' names, so that equal layers have equal code."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(subgraph.inputs)}
    for node in subgraph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, "value")
    for node in subgraph.outputs:
        # Compiled code would give the weights behind it a gradient of zeros, where they should get none.
        op = fragment.origins[node]
        if isinstance(value(op), torch.Tensor) and op not in fragment.dataflow.needs_grad:
            copies[node] = graph.call_method("detach", (copies[node],))
    graph.output(tuple(copies[node] for node in subgraph.outputs))
    return fx.GraphModule(nn.Module(), graph)
