"""Runs a fragment's graph as a few functions, which can each be compiled or put on a stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import fx, nn

from autostage.runtime.capture.analysis.dataflow import Dataflow


@dataclass
class FragmentGraph:
    """A fragment's graph, as it runs on this rank."""

    graph: fx.Graph
    origins: dict[fx.Node, fx.Node]
    """Maps each node of the graph to its traced node. Those that a rewrite added have none."""
    dataflow: Dataflow

    @property
    def calls(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]


Speedup = Callable[[FragmentGraph], Callable[..., Any]]
"""Makes a faster function with the graph's arguments and results."""


class Subgraph:
    """Some nodes of a fragment as one function, with the values that it reads and produces."""

    def __init__(self, nodes: Sequence[fx.Node]) -> None:
        self.nodes, own = nodes, set(nodes)
        read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        self.inputs = [source for source in read if source not in own]
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        self.function: Callable[..., Any] = fx.GraphModule(nn.Module(), graph).forward


class SubgraphSequence:
    """Calls the subgraphs one after the other, and frees each value after its last reader."""

    def __init__(self, graph: fx.Graph, subgraphs: Sequence[Subgraph]) -> None:
        self.subgraphs = subgraphs
        self._arguments = [node for node in graph.nodes if node.op == "placeholder"]
        self._results = cast(Sequence[fx.Node], graph.output_node().args[0])
        last_reader = {node: index for index, subgraph in enumerate(subgraphs) for node in subgraph.inputs}
        self._freed_after: list[list[fx.Node]] = [[] for _ in subgraphs]
        for node in last_reader.keys() - set(self._results):
            self._freed_after[last_reader[node]].append(node)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        values = dict(zip(self._arguments, arguments, strict=True))
        for index, subgraph in enumerate(self.subgraphs):
            values.update(
                zip(subgraph.outputs, self.run(index, [values[n] for n in subgraph.inputs]), strict=True)
            )
            for node in self._freed_after[index]:
                del values[node]
        return tuple(values[node] for node in self._results)

    def run(self, index: int, inputs: list[Any]) -> Sequence[Any]:
        return self.subgraphs[index].function(*inputs)
