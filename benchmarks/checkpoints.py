"""What each of four ranks reads, writes and holds at start, save and resume, and a save on a slow disk."""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from safetensors.torch import save_model
from torch import nn

from autostage import placement
from autostage.api.documents.assignment import Assignment
from autostage.api.resources.job import JobSpec
from autostage.runtime import Training, local
from autostage.runtime.launcher import launcher

RANKS = 4
PLANS: dict[str, dict[str, Any]] = {
    "DDP": {"replicas": 4, "sharded": False},
    "FSDP": {"replicas": 4, "sharded": True},
    "tensor 4": {"tensor": 4},
    "2 stages x 2 replicas": {"stages": 2, "replicas": 2, "sharded": False},
}


class Block(nn.Module):
    """A residual MLP, which tensor parallelism can divide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu())


def model(width: int, layers: int) -> nn.Module:
    return nn.Sequential(*(Block(width) for _ in range(layers)))


def job(
    width: int, layers: int, records: str, weights: str | None = None, bytes_per_second: float = 0
) -> Training:
    """`bytes_per_second` slows the writes of the last rank, so that the others have to wait for it."""
    _instrument(Path(records), bytes_per_second)
    return Training(
        lambda: model(width, layers),
        torch.randn(16, width),
        lambda named: torch.optim.AdamW(named, 1e-4),
        loss=lambda net, batch: net(batch).square().mean(),
        weights=weights,
    )


def _memory_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def _instrument(records: Path, bytes_per_second: float) -> None:
    """Reads are the kernel's count for the process. Its count of writes would include the sockets."""
    from autostage.runtime.checkpoint.manager import CheckpointManager
    from autostage.runtime.weights.initial_state import InitialState

    counts, held, write = Counter[str](), dict[str, int](), os.write

    def counted_write(descriptor: int, data: Any) -> int:
        path = str(Path(f"/proc/self/fd/{descriptor}").readlink())
        if "/checkpoints/" not in path and "/.model." not in path:
            return write(descriptor, data)
        if bytes_per_second and dist.get_rank() == RANKS - 1:
            data = data[: max(int(bytes_per_second / 10), 1)]
            time.sleep(len(data) / bytes_per_second)
        count = write(descriptor, data)
        counts["checkpoint written" if "/checkpoints/" in path else "model written"] += count
        return count

    def measure(owner: type, name: str, phase: str) -> None:
        original = getattr(owner, name)

        def measured(*arguments: Any) -> Any:
            if phase != "load":
                Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
                held[phase] = _memory_bytes("VmRSS")
            read, began = read_bytes(), time.monotonic()
            result = original(*arguments)
            counts[f"{phase} read"] += read_bytes() - read
            counts[f"{phase} milliseconds"] += int(1000 * (time.monotonic() - began))
            if phase in held or name == "fill":
                grown = "start" if name == "fill" else phase
                counts[f"{grown} memory"] = _memory_bytes("VmHWM") - held[grown]
            (records / f"{dist.get_rank()}.json").write_text(json.dumps(counts))
            return result

        setattr(owner, name, measured)

    def fill(initial: InitialState, local: Any, original: Any = InitialState.fill) -> None:
        plan = local.parallel.plan
        # Tensor shards are held as plain local tensors.
        sizes = (
            t.numel() * t.itemsize * (plan.tensor if n in local.splits else 1)
            for n, t in local.tensors.items()
        )
        counts["share"] = sum(sizes) // plan.dims.devices_per_stage
        original(initial, local)

    os.write, InitialState.fill = counted_write, fill  # type: ignore[assignment,method-assign]
    measure(CheckpointManager, "__init__", "load")
    measure(InitialState, "__init__", "start")
    measure(InitialState, "fill", "load")
    measure(CheckpointManager, "resume", "load")
    measure(CheckpointManager, "save", "save")
    measure(CheckpointManager, "finish", "wait")
    measure(CheckpointManager, "write_model", "model")


def read_bytes() -> int:
    return psutil.Process().io_counters().read_chars


class Trials:
    """Runs one model under any plan, and returns each rank's counts."""

    def __init__(self, folder: Path, **params: Any) -> None:
        self._folder, self._params = folder, {**params, "records": str(folder)}
        local.start(self._assignment({}, {}, {}).spec)
        self._graph = launcher.trace(self._assignment({}, {}, {}))

    def run(
        self, pins: dict[str, Any], output: Path, training: dict[str, Any], **params: Any
    ) -> list[Counter[str]]:
        assignment = self._assignment(pins, training, params)
        plan = placement.plan(self._graph, local.this_machine(assignment.spec), assignment.spec)
        local.train(assignment, plan, output, lambda event: None)
        return [Counter(json.loads((self._folder / f"{rank}.json").read_text())) for rank in range(RANKS)]

    def _assignment(
        self, pins: dict[str, Any], training: dict[str, Any], params: dict[str, Any]
    ) -> Assignment:
        spec = {
            "entrypoint": "benchmarks.checkpoints:job",
            "params": {**self._params, **params},
            "training": {"steps": 1, "globalBatchSize": 8, **training},
            "devices": {"type": "cpu"},
            "parallelism": {"stages": 1, "replicas": 1, "tensor": 1, **pins},
        }
        root = str(Path(__file__).parents[1])
        return Assignment(name="checkpoints", spec=JobSpec.model_validate(spec), code_dirs=[root])


def most(counts: list[Counter[str]], name: str) -> int:
    return max(rank[name] for rank in counts)


def over_share(counts: list[Counter[str]], name: str, copies: int = 1) -> float:
    """A share is a stage's weights over its ranks. With AdamW's moments a checkpoint has three copies."""
    return max(rank[name] / (copies * rank["share"]) for rank in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--peer-timeout-seconds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, built = Path(temporary), model(options.width, options.layers)
        output, weights = folder / "output", str(folder / "weights.safetensors")
        trials = Trials(folder, width=options.width, layers=options.layers)
        save_model(built, weights)
        sizes = [parameter.nbytes for parameter in built.parameters()]
        print(f"Weights {sum(sizes) / 1e6:.0f} MB, the largest {max(sizes) / 1e6:.0f} MB.")
        print("The rank that does most, over its share; memory is its growth in MB.\n")
        print(
            "| Plan | Reads weights | Writes checkpoint | Resumes | Resumes the row above | Writes model ",
            end="",
        )
        print("| Start, drawn | Start, from files | Save | Model |\n" + "|---" * 10 + "|")
        trials.run(list(PLANS.values())[-1], output, {})
        for name, pins in PLANS.items():
            changed = trials.run(pins, output, {"steps": 2})
            same = trials.run(pins, output, {"steps": 3})
            shutil.rmtree(output)
            from_files = trials.run(pins, output, {}, weights=weights)
            shutil.rmtree(output)
            drawn = trials.run(pins, output, {})
            ratios = [
                over_share(from_files, "load read"),
                over_share(drawn, "checkpoint written", 3),
                over_share(same, "load read", 3),
                over_share(changed, "load read", 3),
                over_share(drawn, "model written"),
            ]
            memory = [most(counts, "start memory") for counts in (drawn, from_files)]
            memory += [most(drawn, "save memory"), most(drawn, "model memory")]
            cells = [name, *(f"{ratio:.3f}" for ratio in ratios), *(f"{size / 1e6:.0f}" for size in memory)]
            print(f"| {' | '.join(cells)} |", flush=True)
        shutil.rmtree(output)
        limit = options.peer_timeout_seconds
        slow = trials.run(
            PLANS["DDP"],
            output,
            {"peerTimeoutSeconds": limit},
            bytes_per_second=3 * sum(sizes) / RANKS / (5 * limit),
        )
        seconds, committed = most(slow, "wait milliseconds") / 1000, list(output.glob("checkpoints/step-*"))
        print(f"\nWith peerTimeoutSeconds {limit}, a save took {seconds:.0f} s. Committed: {len(committed)}.")


if __name__ == "__main__":
    main()
