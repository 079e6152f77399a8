"""Forward passes on real tensors, for a model that has no graph to answer these questions."""

import copy
import math
import re

import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.api.job import JobSpec
from autostage.runtime.capture.export import checked_loss, gpu_calls, host_autocast
from autostage.runtime.cuda.host_view import HostView, on_host
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.layout import Layout
from autostage.runtime.masked_means import Divide, MaskedMeans, reciprocal
from autostage.runtime.model.hollow import build_whole
from autostage.runtime.seeding import HostRandomState, seed_host
from autostage.runtime.training import Training
from autostage.runtime.user_code import blame_user

_LARGEST_BYTES = 2**29
_SAMPLES = 4
_GPU_WORDS = re.compile(r"cuda|nvidia|triton|driver", re.IGNORECASE)
"""In the error of a pass that may only lack a real GPU."""


class Inconclusive(Exception):
    pass


def is_small(model: nn.Module) -> bool:
    return sum(parameter.nbytes for parameter in model.parameters()) <= _LARGEST_BYTES


def check_forward(training: Training, spec: JobSpec, model: nn.Module, layout: Layout) -> None:
    """Tells a bug in the user's forward pass, which should stop the job here, from a limit of the tracer."""
    batch = layout.example(spec.training.micro_batch_size or 2)
    try:
        with (
            blame_user("the forward pass"),
            torch.no_grad(),
            host_autocast(spec.training.precision, spec.devices.type),
            gpu_calls(spec.devices.type, HostView(tensors_claim_gpu=False)),
        ):
            checked_loss(training.compute_loss(model, batch.rebuild()))
    except UserError as error:
        if spec.devices.type == "cpu" or not _GPU_WORDS.search(str(error.__cause__)):
            raise


def measure_coupling(training: Training, spec: JobSpec, layout: Layout) -> str | None:
    """Compares the loss of a few samples with the mean of its halves'. Raises `Inconclusive`."""
    if not layout.sliceable:
        raise Inconclusive
    model = build_whole(training.model, spec.training.seed).eval()
    batch = layout.samples.collate(layout.samples.take(0, _SAMPLES))
    counts: list[torch.Tensor] = []

    def count(total: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        counts.append(labels)
        return total * reciprocal(labels)

    def half(part: Batch) -> float:
        remaining = list(counts)
        loss = _loss(training, model, part, lambda total, _: 2 * total * reciprocal(remaining.pop(0)))
        if remaining:
            raise Inconclusive
        return loss

    whole = _loss(training, model, batch, count)
    halves = sum(map(half, layout.split(batch, (1, 1)))) / 2
    if not math.isfinite(whole + halves) or whole != _loss(
        training, model, batch, lambda t, n: t * reciprocal(n)
    ):
        raise Inconclusive  # State outside the model changed it.
    if math.isclose(whole, halves, rel_tol=1e-4, abs_tol=1e-6):
        return None
    return (
        f"the loss of {_SAMPLES} samples is {whole:.6g}, but the mean over their two halves is {halves:.6g}"
    )


def _loss(training: Training, model: nn.Module, batch: Batch, divide: Divide) -> float:
    seed_host(0)
    before = HostRandomState.current()
    try:
        with torch.no_grad(), on_host(), MaskedMeans(divide):
            loss = float(training.compute_loss(copy.deepcopy(model), batch.to(torch.device("cpu")).rebuild()))
    except Exception as error:  # In eval mode a model may return something else, or it may need a GPU.
        raise Inconclusive from error
    after = HostRandomState.current()
    if (
        not after.cpu.equal(before.cpu)
        or after.python != before.python
        or str(after.numpy) != str(before.numpy)
    ):
        raise Inconclusive  # The halves would draw other numbers than the whole.
    return loss
