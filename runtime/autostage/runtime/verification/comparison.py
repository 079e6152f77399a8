"""Compares what the ranks saved with the plain loop."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.runtime.checkpoint.formats.opening import open_reader
from autostage.runtime.cuda.host_only import on_host
from autostage.runtime.data.samples import training_samples
from autostage.runtime.entrypoint import load_training
from autostage.runtime.output.checkpoints import read_manifest
from autostage.runtime.user_code.frames import blame_user, summary
from autostage.runtime.verification.check import TOLERANCE, Difference, VerificationResult
from autostage.runtime.verification.plain_loop import PlainRun, Tensors, run_plain_loop, wide

_ROUNDING_MARGIN = 10
"""A tensor may differ this many times as much as it does between two plain runs that round differently."""
_MAX_PERTURBATIONS = 12
"""How many plain runs from perturbed weights are tried.

Rounding decides a near tie, as in max pooling, so only some plain runs take the side that the job took.
"""
_OUTLIER_SHARE = 0.01
"""The share of a tensor's updates that is capped under a non-linear optimizer.

There a gradient near zero may have either sign.
"""


def compare(_launcher: object, job: Assignment, trained: Path, gradients: Path) -> VerificationResult:
    """Runs the plain loop, and compares it with the job's output in `trained` and `gradients`."""
    training, settings = load_training(job), job.spec.training
    samples, batch = training_samples(training, settings), settings.global_batch_size
    size = settings.micro_batch_size or batch
    steps = [
        [samples.batch(at, size).rebuild() for at in range(start, start + batch, size)]
        for start in range(0, settings.last_step * batch, batch)
    ]

    def plain(perturbation: int) -> PlainRun:
        with blame_user("the plain PyTorch loop"), on_host():
            run = run_plain_loop(training, settings, steps, perturbation)
            if run.optimizer_error and job.spec.devices.type == "cpu":
                raise run.optimizer_error
        return run

    perturbed = cache(lambda: plain(1))
    run, records = plain(0), (trained / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(record)["loss"] for record in records]
    saved, saved_gradients = _reader(trained, run), _reader(gradients, run)
    kinds: dict[str, tuple[Callable[[str], torch.Tensor], Callable[[PlainRun], Tensors]]] = {
        "Losses": (_loss_tensor(losses[: len(run.losses)]).__getitem__, lambda run: _loss_tensor(run.losses)),
        "Gradients": (saved_gradients, lambda run: run.gradients),
        "Updates": (lambda name: saved(name) - wide(run.initial[name]), lambda run: run.updates),
        "Buffers": (saved, lambda run: run.buffers),
    }

    def differences(reference: PlainRun, other: PlainRun | None = None) -> dict[str, Difference]:
        """Compares the job, or else the `other` plain run, with `reference`."""
        found = {}
        for kind, (actual, of) in kinds.items():
            if expected := {
                n: tensor for n, tensor in of(reference).items() if kind == "Losses" or n in run.keys
            }:
                outliers = _OUTLIER_SHARE if kind == "Updates" and not run.is_linear else 0.0
                rounding = lambda of=of: (of(run), of(perturbed()))  # noqa: E731
                values = of(other).__getitem__ if other else actual
                found[kind] = _difference(values, expected, rounding, outliers, kind == "Buffers")
        return found

    comparison, spread = VerificationResult(losses, run.losses, differences(run), run.draws_noise), 0.0
    for perturbation in () if comparison.matches or run.draws_noise else range(1, _MAX_PERTURBATIONS + 1):
        other = perturbed() if perturbation == 1 else plain(perturbation)
        # It is a reference of its own. As a margin, its distance would let a fault of that size pass.
        if (found := replace(comparison, differences=differences(other))).matches:
            for kind, difference in comparison.differences.items():
                difference.unexplained = min(difference.unexplained, found.differences[kind].unexplained)
            comparison.remarks.append(
                "The model is sensitive to rounding: plain PyTorch gives the split's result when its weights "
                "start a rounding error away."
            )
            break
        spread = max(spread, *(difference.unexplained for difference in differences(run, other).values()))
    if not comparison.matches and spread > TOLERANCE:
        comparison.remarks.append(
            f"Rounding alone moves plain PyTorch's own result by {spread:.1e}, so a difference of that size "
            "may be rounding or a fault; compare fewer --steps, or with another training.seed."
        )
    if run.optimizer_error:
        problem = summary(run.optimizer_error)
        comparison.remarks.append(
            f"Only the first step is compared: the optimizer fails on a CPU ({problem})."
        )
    return comparison


def _loss_tensor(losses: list[float]) -> Tensors:
    return {"": torch.tensor(losses, dtype=torch.float64)}


def _reader(output: Path, run: PlainRun) -> Callable[[str], torch.Tensor]:
    """Reads the last checkpoint, since model/ may be only an adapter, or rounded to another dtype."""
    path = max(output.glob("checkpoints/step-*"))
    reader = open_reader(path, read_manifest(path))
    omitted = reader.omitted()

    def read(name: str) -> torch.Tensor:
        if name in omitted:  # The ranks found it unchanged, and a wrong first value shows in the losses.
            return wide(run.initial[name])
        if (key := f"model/{name}") not in reader.entries:
            raise UserError(
                f"the job's checkpoint lacks {name}, which plain PyTorch's model has", "RuntimeFailed"
            )
        return wide(reader.read_whole(key))

    return read


def _difference(
    actual: Callable[[str], torch.Tensor],
    expected: Tensors,
    rounding: Callable[[], tuple[Tensors, Tensors]],
    outliers: float,
    one_by_one: bool,
) -> Difference:
    """Compares tensors of one kind: all together, or `one_by_one` if their scales differ, as buffers' do."""
    sizes = {name: _norm(wide(tensor).nan_to_num(0, 0, 0)) for name, tensor in expected.items()}
    whole = math.hypot(*sizes.values()) or 1.0

    def relative(errors: dict[str, float]) -> tuple[float, str]:
        shares = {n: error / ((sizes[n] or 1.0) if one_by_one else whole) for n, error in errors.items()}
        shares = {name: math.inf if math.isnan(share) else share for name, share in shares.items()}
        worst = max(shares, key=shares.__getitem__)
        return shares[worst] if one_by_one else math.hypot(*shares.values()), worst

    error, worst = relative({name: _norm(_subtract(actual(name), expected[name])) for name in expected})
    if error <= TOLERANCE:
        return Difference(error, error, worst)
    one, other = rounding()
    beyond = {
        name: _norm(_subtract(actual(name), expected[name]), outliers)
        - _ROUNDING_MARGIN * _norm(_subtract(other[name], one[name]), outliers)
        for name in expected
    }
    unexplained, worst_beyond = relative({name: 0.0 if left < 0 else left for name, left in beyond.items()})
    return Difference(error, unexplained, worst_beyond if unexplained > TOLERANCE else worst)


def _subtract(values: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Subtracts so that equal infinities, as in a mask, give zero."""
    return (wide(values) - wide(expected)).masked_fill(wide(values) == wide(expected), 0)


def _norm(tensor: torch.Tensor, outliers: float = 0.0) -> float:
    """Returns the L2 norm, with the largest `outliers` share of the elements capped at the next largest."""
    sizes = wide(tensor).abs().flatten()
    if outliers and len(sizes) > 1:
        sizes = sizes.clamp(max=sizes.kthvalue(len(sizes) - math.ceil(outliers * len(sizes))).values)
    return float(torch.linalg.vector_norm(sizes, dtype=torch.float64))
