"""Loads a job in the test's own process, and trains it in a plain loop."""

import torch

from autostage.runtime.entrypoint import call_entrypoint
from autostage.runtime.model.deferred_init import build_materialized
from autostage.runtime.optim.factory import call_factories
from autostage.runtime.settings import resolve_settings
from autostage.runtime.tensor_io.pieces import TensorPiece
from autostage.runtime.weights.loading import WeightFiles
from tests.runtime import harness


def job(entrypoint, params=None, training=None, **pins):
    return harness.job(
        entrypoint, params, training={"steps": 10, "shuffle": True, **(training or {})}, **pins
    )


def load(assignment):
    spec = assignment.spec.model_copy(deep=True)
    training = call_entrypoint(spec.entrypoint, spec.params)
    spec.training = resolve_settings(training, spec.training)
    return training, spec


def losses(training, settings):
    assert not settings.shuffle
    model = build_materialized(training.model, settings.seed)
    if training.weights:
        pieces = [TensorPiece.whole(name, weight) for name, weight in model.named_parameters()]
        WeightFiles(training.weights, model).read_into(pieces)
    optimizer, scheduler = call_factories(training, dict(model.named_parameters()))
    data, batch, found = list(training.dataset), settings.global_batch_size, []
    size = settings.micro_batch_size or batch
    for step in range(settings.steps):
        samples = [data[position % len(data)] for position in range(step * batch, (step + 1) * batch)]
        groups = [samples[first : first + size] for first in range(0, batch, size)]
        loss = sum(harness.plain_loss(training, model, group)["loss"] for group in groups) / len(groups)
        loss.backward()
        if settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
        found.append(loss.item())
    return found
