"""What compiling gains in each step and costs at the start, beside torch.compile on hand-written DDP."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from rich.console import Console
from rich.table import Table

from benchmarks.training import baselines
from benchmarks.training.jobs import start_autostage
from benchmarks.training.models import CASES
from benchmarks.training.turns import RANKS, Contender

Seconds = dict[tuple[str, str], list[float]]
"""By contender and by way of running."""

_PATIENCE_SECONDS = 900
_PLANS = {
    "replicas": {"stages": 1, "replicas": RANKS, "microbatches": 1},
    "stages": {"stages": RANKS, "microbatches": 4, "schedule": "1f1b"},
}


def _ours(model: str, plan: str, compiled: bool, address: str) -> Callable[[], None]:
    """Each start has an empty /tmp, as a new pod does. Only the output folder lasts."""
    pins = {**_PLANS[plan], "sharded": False, "recompute": False}
    output, scratch = Path(address).with_name(f"output-{compiled}"), Path(f"{address}-tmp")
    scratch.mkdir()
    return start_autostage(model, pins, address, compiled, output, {"TMPDIR": str(scratch)})


def _by_hand(model: str, compiled: bool, address: str) -> Callable[[], None]:
    return baselines.start(model, "compiled ddp" if compiled else "ddp", 0, address)


def _measure(model: str, plan: str, rounds: int) -> tuple[Seconds, Seconds]:
    """The seconds until the end of the second step, and those of a step in each round."""
    starters = {"Autostage": partial(_ours, model, plan), "by hand": partial(_by_hand, model)}
    starts: Seconds = {}
    running: dict[tuple[str, str], Contender] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        for way in ("eager", "cold", "cached"):
            for name, start in starters.items():
                address, began = f"{folder}/{len(starts)}", time.perf_counter()
                contender = Contender(
                    address, partial(start, way != "eager", address), False, _PATIENCE_SECONDS
                )
                starts[name, way] = [time.perf_counter() - began]
                print(f"{model}: {name}, {way}, started in {starts[name, way][0]:.1f} s", file=sys.stderr)
                if way == "cold":
                    contender.end()
                else:
                    stack.callback(contender.end)
                    running[name, way] = contender
        steps: Seconds = {key: [] for key in running}
        for number in range(rounds):
            for key in list(running)[:: -1 if number % 2 else 1]:
                steps[key].append(running[key].turn())
    return starts, steps


def _ratio(slower: list[float], faster: list[float]) -> str:
    low, middle, high = quantiles(one / other for one, other in zip(slower, faster, strict=True))
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def _column(model: str, starts: Seconds, steps: Seconds) -> dict[str, str]:
    cells = {}
    for name in ("Autostage", "by hand"):
        for way, word in (("eager", "eager"), ("cached", "compiled")):
            cells[f"{name}: samples/s, {word}"] = f"{CASES[model].batch_size / median(steps[name, way]):.1f}"
        cells[f"{name}: compiled / eager"] = _ratio(steps[name, "eager"], steps[name, "cached"])
        for way in ("cold", "cached"):
            cells[f"{name}: extra start, {way}"] = f"{starts[name, way][0] - starts[name, 'eager'][0]:.1f} s"
    cells["compiled: Autostage / by hand"] = _ratio(steps["by hand", "cached"], steps["Autostage", "cached"])
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=["gpt", "llama"])
    parser.add_argument(
        "--plan", choices=list(_PLANS), default="replicas", help="how Autostage uses the ranks"
    )
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    multiprocessing.set_forkserver_preload(["torch._dynamo", baselines.__name__])
    # The server's imports would else count as part of the first hand-written start.
    (idle := multiprocessing.get_context("forkserver").Process()).start()
    idle.join()
    columns = {
        model: _column(model, *_measure(model, arguments.plan, max(2, arguments.rounds)))
        for model in arguments.models
    }
    table = Table("", *columns, title="Compiled against eager (CPU, measured): medians, and quartiles")
    for row in next(iter(columns.values())):
        table.add_row(row, *(cells[row] for cells in columns.values()))
    Console().print(table)


if __name__ == "__main__":
    main()
