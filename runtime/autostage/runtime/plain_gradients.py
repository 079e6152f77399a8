"""Both sides of `autostage verify`: a job that saves its gradients, and a plain backward pass."""

import json
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from autostage.api.assignment import Assignment
from autostage.runtime.cuda.host_view import on_host
from autostage.runtime.data.batch import Batch
from autostage.runtime.data.samples import Samples
from autostage.runtime.entrypoint import call_entrypoint, load_training
from autostage.runtime.masked_means import MaskedMeans, MeanTerms
from autostage.runtime.model.hollow import build_whole, state_tensors
from autostage.runtime.model.weights import WeightFiles
from autostage.runtime.parallel.label_counts import count_vector
from autostage.runtime.parallel.recompute import unchanged
from autostage.runtime.shards.pieces import Piece
from autostage.runtime.training import Training
from autostage.runtime.user_code import blame_user
from autostage.runtime.verification import Comparison


class _KeepGradients(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for parameter in self.param_groups[0]["params"]:
            parameter.zero_()
            if parameter.grad is not None:
                parameter.add_(parameter.grad)


@torch.compiler.assume_constant_result  # A block under the mode could else not be compiled.
def _is_dropout(func: Any) -> bool:
    return "dropout" in getattr(func, "__name__", "")


class _NoDropout(TorchFunctionMode):
    """Ranks draw other masks than one process does. This catches the calls that no module holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and _is_dropout(func):
            return args[0]
        return func(*args, **{**kwargs, **({"dropout_p": 0.0} if "dropout_p" in kwargs else {})})


def gradients_as_weights(entrypoint: str, params: dict[str, Any]) -> Training:
    """An entrypoint. The gradients take the same way out as trained weights, under any plan."""
    training = call_entrypoint(entrypoint, params)

    def model() -> nn.Module:
        built = training.model()
        for module in built.modules():
            for name, value in vars(module).items():
                if (
                    isinstance(value, float)
                    and "drop" in (type(module).__name__ + name).lower()
                    and value < 1
                ):
                    setattr(module, name, 1.0 if "keep" in name else 0.0)
        return built

    def loss(model: nn.Module, batch: Any) -> torch.Tensor:
        with _NoDropout():
            return training.compute_loss(model, batch)

    loss.__module__ = getattr(training.loss, "__module__", __name__)  # so that it traces as the real one does
    return replace(
        training,
        model=model,
        loss=loss,
        optimizer=lambda named: _KeepGradients([parameter for _, parameter in named], {}),
        scheduler=None,
        eval_dataset=None,
        on_save=None,
    )


def _loss(training: Training, model: nn.Module, batches: list[Batch], sizes: list[int]) -> torch.Tensor:
    def one(batch: Batch, terms: MeanTerms) -> torch.Tensor:
        with MaskedMeans(terms):
            return training.compute_loss(model, batch.to(torch.device("cpu")).rebuild())

    if len(batches) == 1:
        return training.compute_loss(model, batches[0].rebuild())
    counted = [MeanTerms() for _ in batches]
    with torch.no_grad(), unchanged(list(model.buffers())):
        for batch, terms in zip(batches, counted, strict=True):
            one(batch, terms)
    totals = torch.stack([count_vector(terms.counts) for terms in counted]).sum(0)

    def weigh(part: float, index: int, count: torch.Tensor) -> float:
        return float(count) / (float(totals[index]) or 1.0) / part

    parts = zip(batches, (size / sum(sizes) for size in sizes), strict=True)
    return torch.stack([part * one(batch, MeanTerms(partial(weigh, part))) for batch, part in parts]).sum()


def compare(_launcher: object, assignment: Assignment, sizes: list[int], output: Path) -> Comparison:
    """Runs the first batch through the whole model, in parts of these sizes, on the CPU."""
    training, settings = load_training(assignment), assignment.spec.training
    model = build_whole(training.model, settings.seed)
    if training.weights is not None:
        files = WeightFiles(training.weights, model)
        files.read_into([Piece.whole(name, tensor) for name, tensor in state_tensors(model).items()])
    samples = Samples(training.dataset, training.collate_fn, settings.seed, settings.shuffle)
    starts = zip(accumulate(sizes, initial=0), sizes, strict=False)
    batches = [samples.collate(samples.take(start, size), start) for start, size in starts]
    before = torch.get_rng_state()
    with blame_user("the plain model"), on_host():
        loss = _loss(training, model, batches, sizes)
        loss.backward()
    draws_noise = not torch.get_rng_state().equal(before)

    saved, errors, total = WeightFiles(output / "model", model), {}, 0.0
    for name, parameter in model.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        errors[name] = float((saved.read(name) - expected).double().square().sum())
        total += float(expected.double().square().sum())
    return Comparison(
        split_loss=json.loads((output / "metrics.jsonl").read_text())["loss"],
        plain_loss=loss.item(),
        gradient_error=(sum(errors.values()) / (total or 1.0)) ** 0.5,
        draws_noise=draws_noise,
        worst_parameter=max(errors, key=errors.__getitem__),
    )
