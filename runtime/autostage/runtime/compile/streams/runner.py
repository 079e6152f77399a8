"""Launches a fragment's ops as their schedule says.

Autograd runs each op's backward pass on the stream of its forward pass, and orders those streams itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import cuda

from autostage.runtime.capture.analysis.ordering import hidden_dependencies
from autostage.runtime.capture.costs.op_costs import CostCounter
from autostage.runtime.compile.streams.schedule import StreamTask, schedule
from autostage.runtime.compile.subgraphs import FragmentGraph, Subgraph, SubgraphSequence
from autostage.runtime.torch_private import tree_leaves

LEAST_FLOPS = 1_000_000
"""An op with fewer FLOPs than this, or than the bytes that it moves, is not worth its own stream."""


def tasks_of(fragment: FragmentGraph, micro_batch_size: int) -> list[StreamTask]:
    program, calls = fragment.dataflow.program, fragment.calls
    position = {node: at for at, node in enumerate(calls)}
    traced = {
        program.index[fragment.origins[node]]: at for node, at in position.items() if node in fragment.origins
    }
    hidden = hidden_dependencies(fragment.dataflow)
    counter = CostCounter(fragment.dataflow, program.sizes.values_at(micro_batch_size), False)
    dependencies = [[position[n] for n in node.all_input_nodes if n in position] for node in calls]
    cheap = [True] * len(calls)
    for index, at in traced.items():
        dependencies[at] += [traced[source] for source in hidden[index] if source in traced]
        cost = counter.cost(program.ops[index])
        cheap[at] = cost.flops < LEAST_FLOPS or cost.flops < cost.bytes_moved
    return schedule(dependencies, cheap)


class MultiStreamSequence(SubgraphSequence):
    """Runs subgraphs on several streams. The caller sees the results as if all had run on its own stream."""

    def __init__(self, fragment: FragmentGraph, tasks: list[StreamTask]) -> None:
        calls = fragment.calls
        super().__init__(fragment.graph, [Subgraph([calls[op] for op in task.ops]) for task in tasks])
        self._tasks = tasks
        self._streams = [cuda.current_stream(), *(cuda.Stream() for _ in range(max(t.stream for t in tasks)))]
        self._events = {awaited: cuda.Event() for task in tasks for awaited in task.waits}
        pairs = list(zip(self.subgraphs, tasks, strict=True))
        stream_of = {node: task.stream for subgraph, task in pairs for node in subgraph.outputs}
        self._cross_stream_inputs = [
            [at for at, node in enumerate(subgraph.inputs) if stream_of.get(node, 0) != task.stream]
            for subgraph, task in pairs
        ]

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        self._streams[0] = cuda.current_stream()
        # Autocast would hand a weight that it cast on one stream to an op on another.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            results = super().__call__(*arguments)
        except BaseException:
            for stream in self._streams[1:]:  # A capture cannot end while one is not joined.
                self._streams[0].wait_stream(stream)
            raise
        finally:
            torch.set_autocast_cache_enabled(caching)
        keep_for(self._streams[0], results)
        return results

    def run(self, index: int, inputs: list[Any]) -> Sequence[Any]:
        task = self._tasks[index]
        stream = self._streams[task.stream]
        for awaited in task.waits:
            stream.wait_event(self._events[awaited])
        keep_for(stream, [inputs[at] for at in self._cross_stream_inputs[index]])
        with cuda.stream(stream):
            outputs = super().run(index, inputs)
        if index in self._events:
            self._events[index].record(stream)
        return outputs


def keep_for(stream: cuda.Stream, values: Sequence[Any]) -> None:
    """Calls `record_stream` on the tensors, or the allocator could reuse memory that `stream` still reads."""
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor) and value.is_cuda and value.layout == torch.strided:
            value.record_stream(stream)
