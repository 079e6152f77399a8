"""A job, as it is compared with the run that its output folder holds."""

import json
import warnings
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.api.assignment import Assignment
from autostage.runtime.data.samples import evaluation_samples, training_samples
from autostage.runtime.identity.code import module_digests
from autostage.runtime.identity.record import DataProbe, Identity, settings_of
from autostage.runtime.identity.samples import probe
from autostage.runtime.model.hollow import build_skeleton
from autostage.runtime.model.weights import model_identity, probe_files
from autostage.runtime.seeding import seed_host
from autostage.runtime.training import Training

_CHOICES_OF_KERNEL = ("foreach", "fused", "capturable")


class Job:
    def __init__(self, assignment: Assignment, training: Training) -> None:
        self.assignment, self.training, spec = assignment, training, assignment.spec
        optimizer, scheduler = _on_stand_in_weights(training, spec.training.seed)
        follows_evaluation = isinstance(scheduler, ReduceLROnPlateau) and training.eval_dataset is not None
        datasets = ["dataset", "eval_dataset"] if follows_evaluation else ["dataset"]
        self.identity = Identity(
            entrypoint=spec.entrypoint,
            params=json.loads(spec.model_dump_json(include={"params"}))["params"],
            settings=settings_of(spec, follows_evaluation),
            code=module_digests(spec.entrypoint),
            data={name: self._probe(name) for name in datasets},
            weights=None if training.weights is None else probe_files(training.weights),
            optimizer=optimizer,
        )

    @cached_property
    def model(self) -> str:
        """See `model_identity`. It takes a run of the factory."""
        return model_identity(build_skeleton(self.training.model, self.assignment.spec.training.seed).model)

    def differences_from(self, stored: Identity) -> list[str]:
        found = stored.differences(self.identity)
        for name in stored.changed_samples(self.identity):
            # A data set that gives other samples each time, as a live stream does, has none to compare.
            if self._probe(name).has_samples_of(self.identity.data[name]):
                found.append(f"the samples of Training.{name} have changed")
        return found

    def _probe(self, name: str) -> DataProbe:
        """With one seed for all jobs, so that another `training.seed` is not taken for other data."""
        settings = self.assignment.spec.training.model_copy(update={"seed": 0})
        samples = (training_samples if name == "dataset" else evaluation_samples)(self.training, settings)
        return probe(samples, getattr(self.training, name), self.assignment.code_dirs)


def _on_stand_in_weights(training: Training, seed: int) -> tuple[dict[str, str], Any]:
    """The optimizer's class and settings, and the scheduler, as far as their factories take any model."""
    described, scheduler = {}, None
    seed_host(seed)
    with suppress(Exception, SystemExit), warnings.catch_warnings(action="ignore"):
        weights = {"layer.weight": torch.arange(4.0).view(2, 2), "layer.bias": torch.arange(2.0)}
        optimizer = training.optimizer([(name, nn.Parameter(values)) for name, values in weights.items()])
        described["class"] = type(optimizer).__name__
        for name, value in optimizer.param_groups[0].items():
            numbers = value if isinstance(value, tuple) else (value,)
            if name not in _CHOICES_OF_KERNEL and all(isinstance(number, int | float) for number in numbers):
                described[name] = ", ".join(f"{number:.6g}" for number in numbers)
        scheduler = training.scheduler(optimizer) if training.scheduler else None
    return described, scheduler
