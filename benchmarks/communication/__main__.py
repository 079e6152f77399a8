"""Four workers under each gradient exchange, on rate-limited links and on loopback (CPU, measured)."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from rich.console import Console
from rich.table import Table

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.documents.graph import Graph
from autostage.api.documents.plan import Plan
from autostage.api.resources.job import JobSpec
from autostage.runtime import local
from autostage.runtime.launcher import launcher
from benchmarks.communication import model
from benchmarks.communication.gang import Gang
from benchmarks.communication.network import Network, loopback, switched
from benchmarks.communication.survey import topology_of
from benchmarks.training.turns import STEPS_PER_TURN, Contender

WORKERS = POINTS = 4
BASELINE = "stock DDP"
EXACT = ("ring", "hierarchical", "aggregator", "auto")
COMPRESSED = ("bf16", "powersgd")
_WARM_UP_TURNS = 1
_LOSS_STEPS = 8


@dataclass
class Entry:
    """One contender's processes, plan and measurements."""

    gang: Gang
    contender: Contender
    plan: Plan | None
    seconds: list[float] = field(default_factory=list)
    link_bytes: list[float] = field(default_factory=list)


def _assignment(name: str, referee: str) -> Assignment:
    training: dict[str, Any] = {"steps": 500, "globalBatchSize": model.BATCH_SIZE, "shuffle": False}
    pins: dict[str, Any] = {"stages": 1, "replicas": WORKERS, "tensor": 1, "sharded": False}
    if name in COMPRESSED:
        training["gradientCompression"] = name
    else:
        pins["gradientExchange"] = name
    spec = JobSpec(
        entrypoint="benchmarks.communication.model:job",
        params={"referee": referee},
        training=training | {"compile": False},
        devices={"type": "cpu"},
        parallelism=pins,
    )
    return Assignment(name=name, spec=spec, code_dirs=[str(Path(__file__).parents[2])])


def _contest(network: Network, graph: Graph, rounds: int, arguments: argparse.Namespace) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    topology = topology_of(network, _assignment("ring", "").spec)
    if network.switches:
        uplink = topology.fabric.uplink_gigabits_per_second
        between = f", and {1000 * uplink:.0f} between the racks" if uplink else ""
        print(f"The probe finds {1000 * topology.fabric.tcp.gigabits_per_second:.0f} Mbit/s{between}.")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name in (BASELINE, *arguments.contenders):
            gang, referee, plan = Gang(network), f"{folder}/{len(entries)}", None
            start = partial(gang.start_ddp, referee)
            if name != BASELINE:
                assignment = _assignment(name, referee)
                plan = placement.plan(graph, topology, assignment.spec)
                if name == "hierarchical" and plan.exchange.method == "ring":
                    continue
                start = partial(gang.start_plan, assignment.model_copy(update={"plan": plan}))
            print(f"Starting {name}.", file=sys.stderr)
            entries[name] = Entry(gang, Contender(referee, start), plan)
            stack.callback(entries[name].contender.end)
        for turn in range(-_WARM_UP_TURNS, rounds):
            for entry in list(entries.values())[:: 1 if turn % 2 else -1]:
                before, seconds = network.bytes_on_slowest(), entry.contender.turn()
                moved = (now - then for now, then in zip(network.bytes_on_slowest(), before, strict=True))
                if turn >= 0:
                    entry.seconds.append(seconds)
                    entry.link_bytes.append(max(moved, default=0) / STEPS_PER_TURN)
    return entries


def _speed_up(entry: Entry, other: Entry) -> str:
    low, middle, high = quantiles(b / a for a, b in zip(entry.seconds, other.seconds, strict=True))
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def _report(layout: str, entries: dict[str, Entry], rounds: int) -> None:
    last = (1 + _WARM_UP_TURNS + rounds) * STEPS_PER_TURN - 1
    steps = range(max(last - _LOSS_STEPS + 1, 1), last + 1)
    table = Table("", "Exchange", "Step", "Predicted", "Over DDP", "MB a step", "Loss", title=layout)
    table.caption = f"MB: one direction of the slowest link. Loss: steps {steps[0]} to {last}."
    for name, entry in entries.items():
        table.add_row(
            name,
            entry.plan.exchange.in_words if entry.plan else "",
            f"{median(entry.seconds):.3f} s",
            f"{entry.plan.step_seconds:.3f} s" if entry.plan else "",
            _speed_up(entry, entries[BASELINE]),
            f"{median(entry.link_bytes) / 1e6:.1f}" if any(entry.link_bytes) else "",
            f"{entry.gang.loss(steps):.4f}",
        )
    console = Console(width=140)
    console.print(table)
    pinned = [name for name in EXACT[:-1] if name in entries]
    if pinned and "auto" in entries:
        best = min(pinned, key=lambda name: median(entries[name].seconds))
        console.print(
            f"auto over {best}, the fastest exact method: {_speed_up(entries['auto'], entries[best])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    layouts, contenders = ["flat", "racks", "loopback"], [*EXACT, *COMPRESSED]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--megabits", type=float, default=100, help="of each worker's and aggregator's link")
    parser.add_argument("--uplink-megabits", type=float, default=50)
    parser.add_argument("--rounds", type=int, default=5, help="loopback gets eight times as many")
    arguments = parser.parse_args()
    traced = _assignment("ring", "")
    local.start(traced.spec, preload=["benchmarks.communication.gang"])
    graph = launcher.trace(traced)
    print(f"The gradients are {sum(parameter.size_bytes for parameter in graph.parameters) / 1e6:.1f} MB.")
    for layout in arguments.layouts:
        uplink = arguments.uplink_megabits if layout == "racks" else None
        rounds = max(arguments.rounds, 2) * (8 if layout == "loopback" else 1)
        built = (
            loopback(WORKERS)
            if layout == "loopback"
            else switched(WORKERS, POINTS, arguments.megabits, uplink)
        )
        with built as network:
            _report(layout, _contest(network, graph, rounds, arguments), rounds)


if __name__ == "__main__":
    main()
