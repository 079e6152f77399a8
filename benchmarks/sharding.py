"""Our sharded plans against the same layouts written by hand with FSDP2, taking turns on the same cores."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median, quantiles

from rich.console import Console
from rich.table import Table
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from benchmarks.training import baselines
from benchmarks.training.jobs import start_autostage
from benchmarks.training.models import CASES
from benchmarks.training.turns import RANKS, Contender

LEVELS = ("optimizer", "gradients", "weights")
MICROBATCHES = 2


def by_hand(run: baselines.Context, level: int) -> baselines.Step:
    """FSDP2 with a unit for each layer, set to gather and reduce as often as `LEVELS[level]` does."""
    model, mesh = nn.Sequential(*run.case.layers()), init_device_mesh("cpu", (RANKS,))
    gathers_once, reduces_once = LEVELS[level] != "weights", LEVELS[level] == "optimizer"
    for layer in model:
        fully_shard(layer, mesh=mesh, reshard_after_forward=not gathers_once and layer is not model[-1])
    root: FSDPModule = fully_shard(model, mesh=mesh)
    update = run.optimizer(model.parameters())
    batches = run.batches(run.case.batch_size // RANKS // MICROBATCHES)

    def step() -> None:
        for index in range(MICROBATCHES):
            is_last = index == MICROBATCHES - 1
            root.set_reshard_after_backward(is_last or not gathers_once)
            root.set_requires_gradient_sync(is_last or not reduces_once)
            inputs, targets = next(batches)
            (run.case.loss(model(inputs), targets) / MICROBATCHES).backward()
        update.step()
        update.zero_grad()

    return step


def _measure(model: str, level: str, rounds: int) -> tuple[list[float], list[float]]:
    """Returns our seconds for a step and FSDP2's, round by round."""
    pins = {"stages": 1, "replicas": RANKS, "microbatches": MICROBATCHES, "recompute": False}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:

        def enter(name: str, start: Callable[[str], Callable[[], None]]) -> Contender:
            contender = Contender(f"{folder}/{name}", partial(start, f"{folder}/{name}"))
            stack.callback(contender.end)
            return contender

        # A model this small runs its graph, which is where the levels apply, only if it is fused.
        ours = enter("ours", partial(start_autostage, model, pins | {"shardLevel": level}, fused=True))
        theirs = enter("fsdp", partial(baselines.start, model, by_hand, LEVELS.index(level)))
        seconds: dict[Contender, list[float]] = {ours: [], theirs: []}
        for number in range(rounds):
            for contender in list(seconds)[:: -1 if number % 2 else 1]:
                seconds[contender].append(contender.turn())
        return seconds[ours], seconds[theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["llama", "gpt"], default="llama")
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=LEVELS)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    multiprocessing.set_forkserver_preload(["torch._dynamo", baselines.__name__])
    title, samples = "Samples per second (CPU, measured)", CASES[arguments.model].batch_size
    table = Table("level", "Autostage", "FSDP2", "ratio", "its quartiles", title=title)
    for level in arguments.levels:
        ours, theirs = _measure(arguments.model, level, max(2, arguments.rounds))
        low, middle, high = quantiles(other / own for own, other in zip(ours, theirs, strict=True))
        speeds = (f"{samples / median(seconds):.1f}" for seconds in (ours, theirs))
        table.add_row(level, *speeds, f"{middle:.2f}", f"{low:.2f}-{high:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
