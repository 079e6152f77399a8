"""Predicted against measured step times, and the chosen plan against the fastest, on this machine.

Every plan goes through `autostage run`, with a profile of its own. Its error is taken over the steps that
follow at once, as the machine's speed drifts. Then the plans of one model take turns. The first round picks
the chosen plan's closest rivals, and only the later ones judge it: the least of many noisy medians would be
too low.
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any
from unittest.mock import patch

from rich.console import Console
from rich.table import Table

from autostage.api.documents.plan import Plan
from autostage.cli.terminal.console import progress_console
from benchmarks.prediction.entries import Entry, enter, estimate, take_rounds
from benchmarks.training.models import CASES

PINS: dict[str, dict[str, Any]] = {
    "1 device": {"stages": 1, "replicas": 1, "tensor": 1},
    "DDP": {"replicas": 2, "sharded": False, "recompute": False},
    "FSDP": {"replicas": 2, "sharded": True},
    "DDP, recompute": {"replicas": 2, "sharded": False, "recompute": True},
    "tensor 2": {"tensor": 2},
    "gpipe": {"stages": 2, "schedule": "gpipe", "microbatches": 4},
    "1f1b": {"stages": 2, "schedule": "1f1b", "microbatches": 8},
    "interleaved": {"stages": 2, "schedule": "interleaved"},
    "zero-bubble": {"stages": 2, "schedule": "zero-bubble"},
}
_EVERY_MODEL = ["1 device", "DDP", "zero-bubble"]
PLANS = {
    "gpt": [*_EVERY_MODEL, "FSDP", "interleaved"],
    "llama": [*_EVERY_MODEL, "tensor 2", "1f1b"],
    "resnet": [*_EVERY_MODEL, "1f1b", "gpipe"],
    "unet": [*_EVERY_MODEL, "FSDP", "DDP, recompute"],
}
SCREENING_ROUNDS, RIVALS = 1, 2


def _measure(model: str, rounds: int) -> tuple[list[Entry], Entry, list[float]]:
    """The entries, the fastest other plan, and the quartiles of the chosen plan's time over that one's."""
    job = {
        "entrypoint": "benchmarks.training.models:job",
        "params": {"name": model},
        "training": {
            "steps": 10**6,
            "globalBatchSize": CASES[model].batch_size,
            "shuffle": False,
            "compile": False,
        },
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:

        def started(name: str, pins: dict[str, Any]) -> Entry:
            print(f"{model}: {name}", file=sys.stderr)
            entry = enter(Path(folder), name, job, pins)
            stack.callback(entry.contender.end)
            return entry

        chosen = started("chosen", {})
        others = [started(name, PINS[name]) for name in PLANS[model] if not chosen.honours(PINS[name])]
        entries = [chosen, *others]
        take_rounds(others, SCREENING_ROUNDS)
        rivals = sorted(others, key=lambda entry: mean(entry.later_seconds))[:RIVALS]
        for entry in others:
            if entry not in rivals:  # A paused run's heartbeats still take a little of the cores.
                entry.contender.end()
        take_rounds([rivals[0], chosen, *rivals[1:]], rounds)
        estimate(entries)

    def ratios(rival: Entry) -> list[float]:
        pairs = zip(chosen.later_seconds[-rounds:], rival.later_seconds[-rounds:], strict=True)
        return [own / theirs for own, theirs in pairs]

    fastest = max(rivals, key=lambda rival: median(ratios(rival)))
    return entries, fastest, quantiles(ratios(fastest))


def _described(plan: Plan) -> str:
    if len(plan.stages) > 1:
        kind: str = plan.schedule
    elif plan.replicas > 1:
        kind = "FSDP" if plan.sharded else "DDP"
    else:
        kind = "tensor 2" if plan.tensor > 1 else "1 device"
    recompute = ", recompute" * any(stage.recompute for stage in plan.stages)
    return f"{kind}{recompute}, {plan.microbatches} x {plan.micro_batch_size}"


def _error(predicted: float, measured: float) -> float:
    return predicted / measured - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(PLANS), default=list(PLANS))
    parser.add_argument("--rounds", type=int, default=7, help="between the chosen plan and its rivals")
    arguments = parser.parse_args()
    # Only the main thread may handle signals. The ranks end when this process does.
    with Path(os.devnull).open("w") as progress_console.file, patch("signal.signal"):
        results = {model: _measure(model, max(2, arguments.rounds)) for model in arguments.models}

    columns = ("model", "plan", "measured", "predicted", "error", "roofline", "error")
    times = Table(*columns, title="Milliseconds for a step (CPU)", box=None)
    choices = Table("model", "chosen", "fastest other", "time ratio", "quartiles", title="Choices", box=None)
    for model, (entries, fastest, (low, middle, high)) in results.items():
        for entry in entries:
            cells = [f"{entry.first_seconds * 1e3:.0f}"]
            for seconds in (entry.plan.step_seconds, entry.roofline_seconds):
                cells += [f"{seconds * 1e3:.0f}", f"{_error(seconds, entry.first_seconds):+.0%}"]
            times.add_row(model, _described(entry.plan), *cells)
        plans = (_described(entries[0].plan), _described(fastest.plan))
        choices.add_row(model, *plans, f"{middle:.2f}", f"{low:.2f}-{high:.2f}")
    Console().print(times, "", choices)
    every = [entry for entries, _, _ in results.values() for entry in entries]
    measured = [abs(_error(entry.plan.step_seconds, entry.first_seconds)) for entry in every]
    roofline = [abs(_error(entry.roofline_seconds, entry.first_seconds)) for entry in every]
    print(f"\nOver {len(every)} plans of {len(results)} models:")
    print(f"  from a profile: median error {median(measured):.1%}, greatest {max(measured):.1%}")
    print(f"  from the roofline alone: median error {median(roofline):.1%}, greatest {max(roofline):.1%}")
    worst = max(middle for _, _, (_, middle, _) in results.values())
    print(f"  the chosen plan takes at most {worst:.2f} times as long as the fastest other")


if __name__ == "__main__":
    main()
