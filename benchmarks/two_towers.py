"""A two-tower model's measured step under the learned placer, against the best chain, on this machine."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from autostage.cli.terminal.console import progress_console
from autostage.runtime import Training
from benchmarks.prediction.entries import Entry, enter, take_rounds
from benchmarks.training.models import LENGTH, WIDTH, Embedding, GPTBlock, optimizer

BATCH, WORDS, PATCH = 32, 1000, 8
PINS: dict[str, dict[str, Any]] = {
    "learned": {"stages": 2, "placer": "learned"},
    "best chain": {"stages": 2, "placer": "dp"},
    "one device, both cores": {"stages": 1, "replicas": 1, "tensor": 1},
}


class TwoTowers(nn.Module):
    """Pictures and captions, with a contrastive loss."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.pictures = nn.Sequential(*(GPTBlock() for _ in range(4)))
        self.captions = nn.Sequential(Embedding(WORDS), *(GPTBlock() for _ in range(2)))

    def forward(self, picture: Tensor, caption: Tensor) -> Tensor:
        seen = self.pictures(self.patches(picture).flatten(2).transpose(1, 2)).mean(1)
        read = self.captions(caption).mean(1)
        likeness = 10 * F.normalize(seen) @ F.normalize(read).T
        return -likeness.log_softmax(1).diagonal().mean()


def job(referee: str) -> Training:
    pairs = [(torch.randn(3, 64, 64), torch.randint(WORDS, (LENGTH,))) for _ in range(2 * BATCH)]
    return Training(TwoTowers, pairs, lambda named: optimizer(named, referee))


def _measure(microbatches: int, rounds: int) -> list[Entry]:
    training = {
        "steps": 10**6,
        "globalBatchSize": BATCH,
        "microBatchSize": BATCH // microbatches,
        "compile": False,
    }
    spec = {"entrypoint": "benchmarks.two_towers:job", "params": {}, "training": training}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        entries = []
        for name, pins in PINS.items():
            entries.append(enter(Path(folder), name, spec, pins))
            stack.callback(entries[-1].contender.end)
        take_rounds(entries, rounds)
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--microbatches", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 4])
    options = parser.parse_args()
    columns = ("micro-batches", "plan", "chunks", "predicted", "measured", "over learned", "quartiles")
    table = Table(*columns, title="Milliseconds for a step (CPU)", box=None)
    # Only the main thread may handle signals. The ranks end when this process does.
    with Path(os.devnull).open("w") as progress_console.file, patch("signal.signal"):
        for microbatches in options.microbatches:
            entries = _measure(microbatches, max(options.rounds, 2))
            for entry in entries:
                pairs = zip(entry.later_seconds, entries[0].later_seconds, strict=True)
                low, middle, high = quantiles([own / learned for own, learned in pairs])
                times = (
                    f"{1e3 * seconds:.0f}"
                    for seconds in (entry.plan.step_seconds, median(entry.later_seconds))
                )
                chunks = str(len(entry.plan.chunks))
                table.add_row(
                    str(microbatches), entry.name, chunks, *times, f"{middle:.2f}", f"{low:.2f}-{high:.2f}"
                )
    Console().print(table)


if __name__ == "__main__":
    main()
