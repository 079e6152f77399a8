"""Splits the profiled graphs of Tarnawski et al. (NeurIPS 2020) with the planner's own search."""

import argparse
import json
import math
import sys
import time
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError, model_validator

from autostage.api.base import Contract
from autostage.api.errors import UserError
from autostage.placement.search.reordering import partition as pipeline
from autostage.placement.search.reordering.dag import Dag, Indices, sum_transfers
from autostage.placement.search.reordering.ideals import Ideals, StepCounter
from benchmarks.partitioning.balance import search as balance

EFFORT = 2 * balance.STEPS_PER_SECOND
DEADLINE_SECONDS = 8.5
"""A backstop for slow machines. Elsewhere the effort runs out first, so the result is always the same."""
LARGEST_CONTIGUOUS_START = 20_000
"""A larger graph gets no contiguous split to start from, which would take most of the time."""

Amount = Annotated[float, Field(ge=0, le=1e100)]
Id = int | str
T = TypeVar("T")


class Node(Contract):
    """A vertex of a profiled graph."""

    id: Id
    fpga_latency: Amount
    size: Amount = 0
    is_backward_node: bool = False
    color_class: Id | None = None


class Edge(Contract):
    """A value that one node sends to another."""

    source_id: Id
    dest_id: Id
    cost: Amount


class Workload(Contract):
    """A profiled graph with its devices, in the published format."""

    nodes: Annotated[list[Node], Field(min_length=1)]
    edges: list[Edge]
    devices: Annotated[int, Field(ge=1, alias="maxFPGAs")]
    memory_bytes: Annotated[float, Field(ge=0, alias="maxSizePerFPGA")]

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        ids = {node.id for node in self.nodes}
        if len(set(map(str, ids))) < len(self.nodes):
            raise ValueError("two nodes have the same id")
        for edge in self.edges:
            if not ids.issuperset((edge.source_id, edge.dest_id)):
                raise ValueError(f"the edge from {edge.source_id} to {edge.dest_id} names an unknown node")
        return self


class Reference(Contract):
    """The published result for a graph."""

    max_load: Annotated[float, Field(gt=0)]


class Result(NamedTuple):
    """The split that was found, the search's time, and a lower bound on the load."""

    assignment: dict[Id, int]
    seconds: float
    lower_bound: float


def read(path: Path, schema: TypeAdapter[T]) -> T:
    try:
        return schema.validate_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}; check the path") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise UserError(
            f"{path}: {cause}; give a file in the format of github.com/msr-fiddle/dnn-partitioning"
        ) from error


def as_dag(workload: Workload) -> tuple[Dag, dict[Id, int]]:
    """Returns a graph with a vertex for each colour class, and the vertex of each node."""
    classes: dict[tuple[bool, Id], int] = {}
    vertex = {
        node.id: classes.setdefault(
            (False, node.id) if node.color_class is None else (True, node.color_class), len(classes)
        )
        for node in workload.nodes
    }
    group, devices = [vertex[node.id] for node in workload.nodes], min(workload.devices, len(classes))
    seconds = np.bincount(group, [node.fpga_latency for node in workload.nodes]).astype(float)
    forward = {node.id for node in workload.nodes if not node.is_backward_node}
    ordered = [e for e in workload.edges if e.source_id in forward and e.dest_id in forward]
    readers, cost = defaultdict[Id, list[int]](list), defaultdict[Id, float](float)
    for edge in workload.edges:
        readers[edge.source_id].append(vertex[edge.dest_id])
        cost[edge.source_id] = max(cost[edge.source_id], edge.cost)
    dag = Dag(
        seconds=np.repeat(seconds[:, None], devices, axis=1),
        size_bytes=np.bincount(group, [node.size for node in workload.nodes]).astype(float),
        memory_bytes=np.full(devices, workload.memory_bytes),
        edges=np.array([(vertex[e.source_id], vertex[e.dest_id]) for e in ordered], np.intp).reshape(-1, 2),
        transfers=sum_transfers(([vertex[maker], *readers[maker]], cost[maker]) for maker in readers),
    )
    return dag, vertex


def any_split(dag: Dag, deadline: float) -> tuple[Indices | None, float]:
    """The best split found that fits, contiguous or not, and a lower bound."""
    bound = balance.lower_bound(dag)
    if math.isinf(bound):
        return None, bound
    start = None
    if dag.vertices <= LARGEST_CONTIGUOUS_START:
        start = pipeline.best_split(dag, deadline=deadline - DEADLINE_SECONDS / 2).assignment
    assignment = balance.balanced(dag, [] if start is None else [start], EFFORT, deadline)
    return assignment if (dag.held_bytes(assignment) <= dag.room_bytes).all() else None, bound


def solve(workload: Workload, contiguous: bool) -> Result:
    began = time.monotonic()
    dag, vertex = as_dag(workload)
    if contiguous:
        split = pipeline.best_split(dag)
        device, bound = split.assignment, split.lower_bound_seconds
    else:
        device, bound = any_split(dag, began + DEADLINE_SECONDS)
    if device is None:
        verdict = "exists" if math.isinf(bound) else "was found"
        raise UserError(
            f"no {'contiguous ' * contiguous}split {verdict} that fits {dag.size_bytes.sum():,.0f} bytes "
            f"on {workload.devices} devices of {workload.memory_bytes:,.0f}; raise maxFPGAs or maxSizePerFPGA"
        )
    assignment = {node: int(device[at]) for node, at in vertex.items()}
    return Result(assignment, time.monotonic() - began, bound)


def compile_kernels(contiguous: bool) -> None:
    """Runs each search on a tiny graph, so that numba's compilation is not timed."""
    dag = Dag(np.ones((1, 1)), np.zeros(1), np.ones(1), np.zeros((0, 2), dtype=np.intp), {})
    ideals = Ideals(dag, 1, StepCounter(urgency=math.inf))
    ideals.take_prefixes(np.zeros(1, dtype=np.intp), 1)
    ideals.best_split(2.0, 1000)
    if not contiguous:
        balance.compile_kernels()


def score(workload: Workload, device: dict[Id, int], contiguous: bool) -> float:
    """The largest load, straight from the task's definition. Raises ValueError if a rule is broken."""
    load, held = defaultdict[int, float](float), defaultdict[int, float](float)
    home: dict[Id, int] = {}
    for node in workload.nodes:
        at = device[node.id]
        if at not in range(workload.devices):
            raise ValueError(f"node {node.id} is on a device that does not exist")
        if node.color_class is not None and home.setdefault(node.color_class, at) != at:
            raise ValueError(f"colour class {node.color_class} is divided")
        load[at] += node.fpga_latency
        held[at] += node.size
    if max(held.values()) > workload.memory_bytes * (1 + 1e-9):
        raise ValueError("a device holds too much")
    backward = {node.id for node in workload.nodes if node.is_backward_node}
    paid, cost, order = set(), defaultdict[Id, float](float), TopologicalSorter[int]()
    for edge in workload.edges:
        cost[edge.source_id] = max(cost[edge.source_id], edge.cost)
        sender, receiver = device[edge.source_id], device[edge.dest_id]
        if sender != receiver:
            paid |= {(edge.source_id, sender), (edge.source_id, receiver)}
            if contiguous and backward.isdisjoint((edge.source_id, edge.dest_id)):
                order.add(receiver, sender)
    try:
        order.prepare()
    except CycleError:
        raise ValueError("the split is not contiguous") from None
    for producer, at in paid:
        load[at] += cost[producer]
    return max(load.values())


def print_table(folder: Path, contiguous: bool, as_json: bool) -> None:
    references = read(folder / "reference.json", TypeAdapter(dict[str, Reference]))
    compile_kernels(contiguous)
    rows = {}
    if not as_json:
        print("| Graph | Nodes | Largest load | Reference | Difference | Lower bound | Seconds |")
        print("|---|--:|--:|--:|--:|--:|--:|")
    for name, reference in references.items():
        workload = read(folder / f"{name}.json", TypeAdapter(Workload))
        result = solve(workload, contiguous)
        load = score(workload, result.assignment, contiguous)
        rows[name] = {
            "load": load,
            "reference": reference.max_load,
            "lowerBound": result.lower_bound,
            "seconds": result.seconds,
        }
        if not as_json:
            print(
                f"| {name} | {len(workload.nodes):,} | {load:.4f} | {reference.max_load:.4f} | "
                f"{load / reference.max_load - 1:+z.2%} | {result.lower_bound:.4f} | {result.seconds:.2f} |"
            )
    if as_json:
        print(json.dumps(rows))
    elif rows:
        ratio, bound = (
            math.prod((row[column] / row["reference"]) ** (1 / len(rows)) for row in rows.values())
            for column in ("load", "lowerBound")
        )
        print(f"| Geometric mean of the ratios | | {ratio:.4f} | 1 | {ratio - 1:+z.2%} | {bound:.4f} | |")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.partitioning", description=__doc__)
    parser.add_argument(
        "path", type=Path, help="one graph, or a folder with reference.json for a table of all"
    )
    parser.add_argument(
        "--contiguous",
        action="store_true",
        help="require a contiguous split; without this a device may hold any nodes",
    )
    parser.add_argument("--json", action="store_true", help="print JSON; its seconds leave compilation out")
    options = parser.parse_args(arguments)
    try:
        if options.path.is_dir():
            print_table(options.path, options.contiguous, options.json)
            return
        workload = read(options.path, TypeAdapter(Workload))
        compile_kernels(options.contiguous)
        result = solve(workload, options.contiguous)
    except UserError as error:
        sys.exit(f"error: {error}")
    load = score(workload, result.assignment, options.contiguous)
    if options.json:
        print(json.dumps({"assignment": result.assignment, "seconds": result.seconds}))
    else:
        print(f"largest load {load:.4f}, lower bound {result.lower_bound:.4f}, in {result.seconds:.2f} s")


if __name__ == "__main__":
    main()
