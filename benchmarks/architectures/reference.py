"""The plain loop's side of one architecture. These run in children of the launcher."""

import json
import math
import resource
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import default_collate

from autostage.api.resources.job import JobSpec, TrainingSettings
from autostage.runtime.checkpoint.formats.opening import read_checkpoint
from autostage.runtime.user_code.frames import summary
from autostage.runtime.verification.plain_loop import PlainRun, run_plain_loop
from autostage.runtime.weights.loading import read_state_dict
from benchmarks.architectures.jobs import job

_MOST_WEIGHTS = 30_000_000
_MOST_BYTES = 4 * 2**30
_FIRST_UPDATE = 0.03
"""Its L2 norm, which is far above the weights' rounding, and too small to make training erratic."""


def shrink(_launcher: object, name: str, settings: TrainingSettings) -> dict[str, Any] | str:
    """The parameters of a job that plain PyTorch can train, or why there is none."""
    problems = []
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for keeps_widths in (False, True):
        params = {"name": name, "keeps_widths": keeps_widths, "lr": 0.0}
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                weights = sum(weight.numel() for weight in _on_host(params).model().parameters())
            if weights > _MOST_WEIGHTS:
                problems.append(f"it keeps {weights:,} weights")
                continue
            run = _plain(params, settings, 1)
        except Exception as error:
            problems.append(summary(error)[:200])
            continue
        norm = _norm(run.gradients)
        if math.isfinite(norm + run.losses[0]) and norm:
            return {**params, "lr": _FIRST_UPDATE / norm}
        problems.append(f"its gradient's norm is {norm}")
    return problems[0]


def compare(_launcher: object, spec: JobSpec, output: Path) -> float:
    """The largest relative L2 error of losses, updates and buffers."""
    run = _plain(spec.params, spec.training, spec.training.steps)
    saved, last = read_state_dict(output / "model"), read_checkpoint(max(output.glob("checkpoints/step-*")))
    # transformers leaves some weights out of its files, such as fixed position tables.
    final = {name: saved.get(keys[0], last.get(f"model/{name}")) for name, keys in run.keys.items()}
    losses = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    updates = {name: final[name] - start for name, start in run.initial.items()}
    return _error(run, losses, updates, final)


def _on_host(params: dict[str, Any]) -> Any:
    with torch.device("cpu"):
        return job(**params)


def _plain(params: dict[str, Any], settings: TrainingSettings, steps: int) -> PlainRun:
    torch.set_num_threads(1)
    training, size = job(**params), settings.global_batch_size
    batches = [[default_collate(training.dataset[step * size : (step + 1) * size])] for step in range(steps)]
    with warnings.catch_warnings(action="ignore"):
        return run_plain_loop(training, settings, batches)


def _error(
    run: PlainRun, losses: list[float], updates: dict[str, torch.Tensor], buffers: dict[str, torch.Tensor]
) -> float:
    floating = {name: buffer for name, buffer in run.buffers.items() if buffer.is_floating_point()}
    counters = {name: buffer for name, buffer in run.buffers.items() if name not in floating}
    pairs = [
        ({"": torch.tensor(losses)}, {"": torch.tensor(run.losses)}),
        (updates, run.updates),
        (buffers, floating),
        (buffers, counters),
    ]
    errors = [
        _norm({name: actual[name].double() - tensor.double() for name, tensor in expected.items()})
        / (_norm(expected) or 1.0)
        for actual, expected in pairs
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _norm(tensors: dict[str, torch.Tensor]) -> float:
    return math.hypot(*(float(tensor.double().norm()) for tensor in tensors.values()))
