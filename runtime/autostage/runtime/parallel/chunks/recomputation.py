"""Runs a chunk's segments so that the backward pass computes again what the plan does not keep.

A segment's graph is divided into runs of kept and of recomputed ops. torch's selective checkpointing decides
for each ATen call, at the price of a Python call each, and would run a kept fused op's collectives again.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx

from autostage.api.documents.plan import Chunk as PlannedChunk
from autostage.runtime.capture.analysis.aliases import written_inputs
from autostage.runtime.capture.analysis.dataflow import Dataflow
from autostage.runtime.capture.analysis.ordering import has_side_effects
from autostage.runtime.capture.analysis.precision import operand_dtype
from autostage.runtime.capture.program import kind, value
from autostage.runtime.compile.subgraphs import FragmentGraph, Speedup, Subgraph, SubgraphSequence
from autostage.runtime.parallel.chunks.replay import Replayed, Tape
from autostage.runtime.torch_private import is_aten_op


class Recomputation:
    """One chunk's recomputation. It is also the last `Rewrite` of the chunk's ops."""

    def __init__(self, dataflow: Dataflow, planned: PlannedChunk, device: torch.device) -> None:
        self._dataflow, self._device = dataflow, device
        self._plain_segments = set(planned.plain_segments)
        self._kept = {dataflow.program.ops[index] for index in planned.kept_ops}
        self._op_of: dict[fx.Node, fx.Node] = {}

    def __call__(self, op: fx.Node, copied: fx.Node) -> fx.Node:
        """Notes that the op's copy, and all that the other rewrites have just added, belong to the op."""
        for node in reversed(copied.graph.nodes):
            if node in self._op_of or node.op == "placeholder":
                break
            self._op_of[node] = op
        return copied

    def around(self, start: int, speedup: Speedup | None) -> Speedup | None:
        """Returns what runs the segment whose first op is `start`. `speedup` is applied to its parts."""
        if start in self._plain_segments:
            return speedup
        return lambda fragment: self._segment(fragment, speedup)

    def _segment(self, fragment: FragmentGraph, speedup: Speedup | None) -> Callable[..., Any]:
        op_of, self._op_of = self._op_of, {}
        following = next(iter(op_of.values()), None)
        for node in reversed(fragment.calls):  # A rewrite may also add a node among those of earlier ops.
            following = op_of.setdefault(node, following)  # type: ignore[arg-type]
        again = self._with_whole_writes(fragment, op_of)
        tapes: list[Tape] = []

        def copy_of(operand: Any, *how: bool) -> Any:
            return tapes[-1].copy_of(operand, *how)

        for node in fragment.calls:
            if node not in again:
                self._copy_operands(fragment, node, op_of, copy_of)
        runs = [list(nodes) for _, nodes in groupby(fragment.calls, again.__contains__)]
        subgraphs = list(map(Subgraph, runs))
        if speedup:
            for subgraph in subgraphs:
                subgraph.function = speedup(_part_of(fragment, subgraph))
        replayed = {
            index: self._replayed(fragment, subgraph, op_of)
            for index, subgraph in enumerate(subgraphs)
            if subgraph.nodes[0] in again
        }
        return _Segment(fragment.graph, subgraphs, replayed, tapes, self._device)

    def _with_whole_writes(self, fragment: FragmentGraph, op_of: dict[fx.Node, fx.Node]) -> set[fx.Node]:
        """Returns the nodes to recompute: the plan's, and all up to the last write to what those touch.

        Memory that is written in place is then never seen half done by a part that runs twice.
        """
        calls, group = fragment.calls, self._dataflow.aliases.group
        firsts: dict[fx.Node, int] = {}
        spans: dict[fx.Node, slice] = {}
        for at, node in enumerate(calls):
            op, given = op_of[node], filter(None, map(fragment.origins.get, node.all_input_nodes))
            for touched in (op, *op.all_input_nodes, *given):
                firsts.setdefault(group(touched), at)
            spans |= {group(target): slice(firsts[group(target)], at + 1) for target in written_inputs(op)}
        again, waiting = {node for node in calls if op_of[node] not in self._kept}, list(spans.values())
        while mixed := [span for span in waiting if not again.isdisjoint(calls[span])]:
            again.update(node for span in mixed for node in calls[span])
            waiting = [span for span in waiting if span not in mixed]
        return again

    def _copy_operands(
        self,
        fragment: FragmentGraph,
        node: fx.Node,
        op_of: dict[fx.Node, fx.Node],
        copy_of: Callable[..., Any],
    ) -> None:
        """Makes those copies of operands that a kept op would make and save, so that they can be dropped."""
        op, dataflow = op_of[node], self._dataflow
        sources = [source for source in op.all_input_nodes if source not in dataflow.program.state]
        in_fp32 = [s for s in sources if getattr(value(s), "dtype", None) == torch.float32]
        if not is_aten_op(op.target) or written_inputs(op):
            return
        if node in fragment.origins:
            rounds = bool(in_fp32) and all(operand_dtype(op, source) == torch.bfloat16 for source in in_fp32)
            flattened = node.args[0] if kind(op) == "linear" else None
            reads = [read for read in node.all_input_nodes if rounds or read is flattened]
        else:  # It enters a tensor block.
            rounds, flattened = True, None
            entering = dataflow.only_in_bf16.intersection(in_fp32)
            reads = [n for n in node.all_input_nodes if op_of.get(n, fragment.origins.get(n)) in entering]
        for read in reads:
            if fragment.origins.get(read) not in dataflow.program.state:
                with node.graph.inserting_before(node):
                    how = rounds, read is flattened, read.op == "placeholder"
                    copied = node.graph.call_function(copy_of, (read, *how))
                node.replace_input_with(read, copied)

    def _replayed(
        self, fragment: FragmentGraph, subgraph: Subgraph, op_of: dict[fx.Node, fx.Node]
    ) -> Replayed:
        dataflow = self._dataflow

        def changes(node: fx.Node) -> bool:
            traced = fragment.origins.get(node) or op_of.get(node)
            members = dataflow.members[dataflow.aliases.group(traced)] if traced else ()
            return any(m in dataflow.program.state and dataflow.is_written_from(m, 0) for m in members)

        return Replayed(
            subgraph,
            is_random=any(has_side_effects(op_of[node]) for node in subgraph.nodes),
            weights={n for n in subgraph.inputs if fragment.origins.get(n) in dataflow.program.state},
            changing={node for node in subgraph.inputs if changes(node)},
        )


class _Segment(SubgraphSequence):
    """Runs each forward pass through a segment on a `Tape` of its own."""

    def __init__(
        self,
        graph: fx.Graph,
        subgraphs: Sequence[Subgraph],
        replayed: dict[int, Replayed],
        tapes: list[Tape],
        device: torch.device,
    ) -> None:
        """`tapes` has the tape of the pass that is running, if any."""
        super().__init__(graph, subgraphs)
        self._replayed, self._tapes, self._device = replayed, tapes, device

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        self._tapes.append(Tape(self._device))
        try:
            return super().__call__(*arguments)
        finally:
            self._tapes.pop().close()

    def run(self, index: int, inputs: list[Any]) -> Sequence[Any]:
        if replayed := self._replayed.get(index):
            return self._tapes[-1].run_replayed(replayed, inputs)
        return self._tapes[-1].run_kept(self.subgraphs[index].function, inputs)


def _part_of(fragment: FragmentGraph, subgraph: Subgraph) -> FragmentGraph:
    """Returns some of a fragment's nodes as a fragment of their own."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in subgraph.inputs}
    for node in subgraph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in subgraph.outputs))
    origins = {copied: fragment.origins[node] for node, copied in copies.items() if node in fragment.origins}
    return FragmentGraph(graph, origins, fragment.dataflow)
