"""Samples per second of Autostage's plans against hand-written ones, taking turns on the same cores."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean, median, quantiles

from rich.console import Console
from rich.table import Table
from torch import nn

from benchmarks.training import baselines
from benchmarks.training.jobs import start_autostage
from benchmarks.training.models import CASES
from benchmarks.training.turns import RANKS, Contender

TRIAL_TURNS = 2
AUTOMATIC, TWO_STAGES = "automatic", "2 stages"
GROUPED = " in groups"
"""Marks a job whose BatchNorm, like that of the baselines, sees only a part of the batch."""
HAND_SPLIT = {"pipelining", "deepspeed"}
RATIOS = {
    "automatic / fastest by hand": (AUTOMATIC, {"ddp", "fsdp", *HAND_SPLIT}),
    "2 stages / pipelining": (TWO_STAGES, {"pipelining"}),
    "2 stages / faster hand split": (TWO_STAGES, HAND_SPLIT),
    "automatic in groups / fastest by hand": (AUTOMATIC + GROUPED, {"ddp", "fsdp", *HAND_SPLIT}),
    "2 stages in groups / faster hand split": (TWO_STAGES + GROUPED, HAND_SPLIT),
    "automatic / limit": (AUTOMATIC, {"independent"}),
    "2 stages / limit": (TWO_STAGES, {"independent"}),
}


def _measure(model: str, names: list[str], rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds for a step, round by round."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:

        def enter(label: str, start: Callable[[str], Callable[[], None]]) -> tuple[float, str, Contender]:
            address = f"{folder}/{label}"
            contender = Contender(address, partial(start, address), label.startswith("independent"))
            stack.callback(contender.end)
            return min(contender.turn() for _ in range(TRIAL_TURNS)), label, contender

        contenders = {
            name: enter(name, partial(start_autostage, model, pins))[2]
            for name, pins in ((AUTOMATIC, {}), (TWO_STAGES, {"stages": RANKS}))
        }
        for name in names:
            settings = baselines.BASELINES[name][1]
            best, *rest = sorted(
                enter(f"{name} {s}", partial(baselines.start, model, name, s)) for s in settings
            )
            print(f"{model}: {best[1]}", file=sys.stderr)
            contenders[name] = best[2]
            if name == "pipelining" and _has_batch_norm(model):
                microbatches = int(best[1].split()[1])
                for ours, pins, groups in (
                    (AUTOMATIC, {}, RANKS),
                    (TWO_STAGES, {"stages": RANKS}, microbatches),
                ):
                    start = partial(start_autostage, model, pins, groups=groups)
                    contenders[ours + GROUPED] = enter(ours + GROUPED, start)[2]
            for _, _, slower in rest:
                slower.end()
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for number in range(rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                seconds[name].append(contenders[name].turn())
        # Without BatchNorm, groups change nothing.
        return {name + GROUPED: seconds[name] for name in (AUTOMATIC, TWO_STAGES)} | seconds


def _has_batch_norm(model: str) -> bool:
    return any(
        isinstance(part, nn.BatchNorm2d) for layer in CASES[model].layers() for part in layer.modules()
    )


def _ratio(seconds: dict[str, list[float]], ours: str, rivals: set[str]) -> list[float]:
    """The quartiles, round by round, against the rival with the best median."""
    rival = min(rivals & seconds.keys(), key=lambda name: median(seconds[name]))
    return quantiles(theirs / own for theirs, own in zip(seconds[rival], seconds[ours], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    multiprocessing.set_forkserver_preload(["torch._dynamo", baselines.__name__])
    names = list(baselines.BASELINES)
    if not find_spec("deepspeed"):
        names.remove("deepspeed")
        print("DeepSpeed is left out; install the `benchmarks` extra to include it.", file=sys.stderr)

    results = {}
    for model in arguments.models:
        results[model] = _measure(model, names, max(2, arguments.rounds))
        print(
            f"{model}: seconds for a step",
            {n: round(median(s), 3) for n, s in results[model].items()},
            file=sys.stderr,
        )
    speeds = Table("", *results, title="Samples per second (CPU, measured)")
    for name in (AUTOMATIC, TWO_STAGES, AUTOMATIC + GROUPED, TWO_STAGES + GROUPED, *names):
        speeds.add_row(name, *(f"{CASES[m].batch_size / median(s[name]):.1f}" for m, s in results.items()))
    ratios = Table("", *results, "geometric mean", title="Ratios: median, and the quartiles")
    for title, (ours, rivals) in RATIOS.items():
        found = [_ratio(seconds, ours, rivals) for seconds in results.values()]
        cells = [f"{middle:.2f}\n{low:.2f}-{high:.2f}" for low, middle, high in found]
        ratios.add_row(title, *cells, f"{geometric_mean(middle for _, middle, _ in found):.2f}")
    Console().print(speeds, ratios)


if __name__ == "__main__":
    main()
