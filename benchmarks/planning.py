"""Time and peak memory of planning from a traced graph, and how both grow with ops and nodes."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from autostage import placement
from autostage.api.documents.graph import Graph
from autostage.api.hardware.topology import Fabric, Topology
from autostage.placement.planner import CUT_SHORT
from benchmarks.suite import clusters
from benchmarks.suite.graphs import graph_file
from benchmarks.suite.models import SUITE, Model, llama_70b

_RACK_NODES, _SPINE_RACKS = 16, 8


def sixteen_mixed() -> Topology:
    nodes = [
        clusters.DGX_H100.node("h100", None, free=4),
        clusters.DGX_A100.node("a100", None),
        clusters.L40S_4.node("l40s", None),
    ]
    return Topology(device_type="gpu", nodes=nodes, fabric=Fabric(tcp=clusters.ETHERNET_25))


def datacentre(size: int) -> Topology:
    """Each rack holds one kind of server. About a third of the nodes are idle, a third partly used."""
    rng = random.Random(0)
    kinds = [
        (clusters.DGX_H100, clusters.NDR),
        (clusters.DGX_A100, clusters.HDR),
        (clusters.HGX_A100_40GB, clusters.HDR),
        (clusters.L40S_8, clusters.ROCE_100),
    ]
    nodes = []
    for index in range(size):
        rack = index // _RACK_NODES
        server, network = kinds[rack % len(kinds)]
        node = server.node(f"node-{index}", network, rng.choice([0, rng.randrange(1, 8), 8]))
        node.switches = [f"spine-{rack // _SPINE_RACKS}", f"rack-{rack}"]
        nodes.append(node)
    return Topology(device_type="gpu", nodes=nodes, fabric=Fabric(tcp=clusters.ETHERNET_25))


class Case(NamedTuple):
    """A model, a cluster and a range of devices to plan for."""

    name: str
    model: Model
    topology: Callable[[], Topology]
    devices: tuple[int, int]
    finer: int = 1
    """Each op is divided into this many."""


_7B = Case("llama-7b", SUITE["llama-7b"], sixteen_mixed, (1, 16))
_70B = Case("llama-70b", llama_70b(), lambda: datacentre(1000), (512, 512))
CASES = {
    "7b": _7B,
    "7b-all-16": _7B._replace(devices=(16, 16)),
    "7b-10x-ops": _7B._replace(finer=10),
    "70b": _70B,
    "70b-up-to-512": _70B._replace(devices=(1, 512)),
    "70b-10x-ops": _70B._replace(finer=10),
    "70b-10x-nodes": _70B._replace(topology=lambda: datacentre(10_000)),
}


def refined(graph: Graph, parts: int) -> Graph:
    """The same work in `parts` times the ops and legal cuts, so that it still fits the same devices."""
    amounts = ("flops", "bytes_moved", "backward_flops", "backward_bytes_moved", "saved_bytes")
    ops: list[Any] = []
    last_part: list[int] = []
    for op in graph.ops:
        count = 1 if op.kind == "input" else parts
        divided = {name: tuple(amount // count for amount in getattr(op, name)) for name in amounts}
        reads = {"inputs": [last_part[source] for source in op.inputs]}
        for part in range(count):
            ops.append(op.model_copy(update={"name": f"{op.name}_{part}", **divided, **reads}))
            reads = {"inputs": [len(ops) - 1], "parameters": []}
        last_part.append(len(ops) - 1)
    return graph.model_copy(update={"ops": ops})


def measure(case: Case, time_limit_seconds: float) -> dict[str, Any]:
    """Meant for a process that has planned nothing yet, so loading the compiled kernels is counted."""
    graph = Graph.unpack(graph_file(case.name, case.model).read_text())
    graph = refined(graph, case.finer) if case.finer > 1 else graph
    topology, spec = case.topology(), case.model.spec(case.devices[1])
    spec.devices.min = case.devices[0]
    started, cpu_started = time.monotonic(), time.process_time()
    plan = placement.plan(graph, topology, spec, time_limit_seconds)
    seconds = time.monotonic() - started
    # Unlike getrusage's figure, this one does not start from the parent's.
    peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return {
        "ops": len(graph.ops),
        "nodes": len(topology.nodes),
        "seconds": seconds,
        "cpu_seconds": time.process_time() - cpu_started,
        "peak_memory_bytes": int(peak_kib) * 1024,
        "cut_short": CUT_SHORT in plan.notes,
        "plan": f"{len(plan.stages)}x{plan.replicas}x{plan.tensor} {plan.schedule}",
        "step_seconds": plan.step_seconds,
        "lower_bound_seconds": plan.lower_bound_seconds,
    }


def _report(name: str, kernels: str, time_limit_seconds: float) -> None:
    """A case that compiles a kernel which no earlier one needed gets a second row, without that cost."""
    cached = set(Path(kernels).rglob("*"))
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.planning", "--here", name, f"--time-limit={time_limit_seconds}"],
        env={**os.environ, "NUMBA_CACHE_DIR": kernels},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
    )
    if output.returncode:
        sys.exit(f"planning {name} failed")
    result = json.loads(output.stdout)
    bound, compiled = result["lower_bound_seconds"], set(Path(kernels).rglob("*")) != cached
    label = f"{name}, compiling" if compiled else name
    print(
        f"| {label} | {result['ops']:,} | {result['nodes']:,} | {result['seconds']:.1f} "
        f"| {result['cpu_seconds']:.1f} | {result['peak_memory_bytes'] / 1e6:.0f} "
        f"| {'yes' if result['cut_short'] else 'no'} | {result['plan']} | {result['step_seconds']:.2f} "
        f"| {format(result['step_seconds'] / bound - 1, '.0%') if bound else 'none'} |",
        flush=True,
    )
    if compiled:
        _report(name, kernels, time_limit_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--time-limit", type=float, default=30.0, help="for each search, in seconds")
    parser.add_argument("--retrace", action="store_true", help="ignore the cached graphs")
    parser.add_argument("--here", choices=CASES, help="plan one case in this process, and print JSON")
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(measure(CASES[arguments.here], arguments.time_limit)))
        return
    for name, model in {CASES[name].name: CASES[name].model for name in arguments.cases}.items():
        graph_file(name, model, arguments.retrace)
    print(
        "| Case | Ops | Nodes | Seconds | CPU seconds | Peak MB | Cut short | Plan | Step, s | Over bound |"
    )
    print("|---" * 10 + "|")
    with tempfile.TemporaryDirectory() as kernels:
        for name in arguments.cases:
            _report(name, kernels, arguments.time_limit)


if __name__ == "__main__":
    main()
