"""Reads a layer profile of PipeDream's as a `Graph`, with the profile's batch as one sample."""

import heapq
import math
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

from autostage.api.documents.graph import Graph, Op, Parameter, Scaled
from autostage.api.errors import UserError
from autostage.api.hardware.topology import Node, Topology
from autostage.placement.hardware.node_devices import device_of

REFERENCE = device_of(
    Node(name="reference", free_devices=1, free_memory_bytes=0, product="Tesla-V100-SXM2-16GB"),
    Topology(device_type="gpu", nodes=[]),
    "fp32",
)
"""The files name no GPU. On this one, each op takes the profile's time, or its dispatch if that is longer."""

_LAYER = re.compile(
    r"node(\d+) -- (.+) -- forward_compute_time=(.+), backward_compute_time=(.+), "
    r"activation_size=\[?(.+?)\]?, parameter_size=(.+)"
)
_EDGE = re.compile(r"node(\d+) -- node(\d+)")
_PRODUCTS = re.compile(r"Conv|Linear|LSTM")
"""Their time follows a GPU's arithmetic, and that of other layers its memory."""
_ALIASES = re.compile(r"View|Size|__getitem__|.*\binplace\b(?!=False)")
_LARGEST_MILLISECONDS, _LARGEST_BYTES = 1e7, 1e15
_REMEDY = "give a graph.txt of PipeDream's profiler"


class _Layer(NamedTuple):
    module: str
    forward_seconds: float
    backward_seconds: float
    output_bytes: int
    parameter_bytes: int

    @property
    def is_input(self) -> bool:
        return re.fullmatch(r"Input\d*", self.module) is not None


def read_profile(path: Path) -> Graph:
    try:
        layers, sources = _parsed(path.read_text(encoding="utf-8-sig"))
        return _graph(path.stem, layers, sources)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; {_REMEDY}") from error
    except ValueError as error:
        raise UserError(f"{path}: {error}; {_REMEDY}") from error


def _parsed(text: str) -> tuple[dict[int, _Layer], dict[int, set[int]]]:
    layers, edges = dict[int, _Layer](), []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if edge := _EDGE.fullmatch(line):
            edges.append((number, int(edge[1]), int(edge[2])))
        elif layer := _LAYER.fullmatch(line):
            if int(layer[1]) in layers:
                raise ValueError(f"line {number} describes node{layer[1]} again")
            times = (_amount(layer[group], _LARGEST_MILLISECONDS, number) / 1000 for group in (3, 4))
            sizes = (sum(_amount(n, _LARGEST_BYTES, number) for n in layer[g].split(";")) for g in (5, 6))
            layers[int(layer[1])] = _Layer(layer[2], next(times), next(times), *map(round, sizes))
        elif line:
            raise ValueError(f"line {number} is neither a layer nor an edge")
    sources = {node: set[int]() for node in layers}
    for number, source, reader in edges:
        if unknown := {source, reader} - layers.keys():
            raise ValueError(f"line {number} names node{min(unknown)}, which no line describes")
        if layers[reader].is_input:
            raise ValueError(f"line {number} leads into an input")
        sources[reader].add(source)
    if not any(one.forward_seconds + one.backward_seconds for one in layers.values() if not one.is_input):
        raise ValueError("no layer takes any time")
    return layers, sources


def _amount(text: str, largest: float, line: int) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= largest:
        raise ValueError(f"line {line} has {text.strip()!r:.40} for a number from 0 to {largest:g}")
    return amount


def _in_order(layers: dict[int, _Layer], sources: dict[int, set[int]]) -> list[int]:
    """Inputs first, and then always the lowest number that is ready."""
    sorter, ready, order = TopologicalSorter(sources), list[tuple[bool, int]](), []
    try:
        sorter.prepare()
    except CycleError as error:
        raise ValueError(f"its edges make a cycle through node{error.args[1][0]}") from error
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (not layers[node].is_input, node))
        order.append(heapq.heappop(ready)[1])
        sorter.done(order[-1])
    return order


def _graph(name: str, layers: dict[int, _Layer], sources: dict[int, set[int]]) -> Graph:
    order = _in_order(layers, sources)
    index_of = {node: index for index, node in enumerate(order)}
    inputs = sum(layer.is_input for layer in layers.values())
    ops, parameters = list[Op](), list[Parameter]()
    for node in order:
        layer, label = layers[node], f"node{node}"
        op = Op(name=label, kind="input", output_bytes=(0, layer.output_bytes))
        op.cut_after = len(ops) + 1 >= inputs
        if not layer.is_input:  # An input's time is the data loader's.
            op.kind, op.module = layer.module.partition("(")[0][:100].lower(), label
            op.inputs = sorted(index_of[source] for source in sources[node])
            if size := layer.parameter_bytes:
                op.parameters = [len(parameters)]
                parameters.append(Parameter(name=f"{label}.weight", elements=size // 4, size_bytes=size))
            op.needs_grad = op.kind != "size" and (size > 0 or any(ops[i].needs_grad for i in op.inputs))
            op.saved_bytes = (0, 0) if _ALIASES.match(layer.module) else op.output_bytes
            op.flops, op.bytes_moved = _work(layer, layer.forward_seconds - REFERENCE.op_seconds)
            backward_seconds = layer.backward_seconds - REFERENCE.op_seconds * op.needs_grad
            op.backward_flops, op.backward_bytes_moved = _work(layer, backward_seconds)
        ops.append(op)
    unread = set(range(len(ops))).difference(*(op.inputs for op in ops))
    ops.append(Op(name="loss", kind="loss", inputs=sorted(unread), output_bytes=(4, 0), needs_grad=True))
    return Graph(fingerprint=name, ops=ops, parameters=parameters, fixed_micro_batch_size=1)


def _work(layer: _Layer, seconds: float) -> tuple[Scaled, Scaled]:
    """The flops or the bytes that take the reference GPU so long."""
    if _PRODUCTS.search(layer.module):
        return (0, round(max(seconds, 0) * REFERENCE.flops_per_second)), (0, 0)
    return (0, 0), (0, round(max(seconds, 0) * REFERENCE.bytes_per_second))
