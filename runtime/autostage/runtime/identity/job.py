"""A job, as it is compared with the run that its output folder holds."""

import json
from functools import cached_property

from autostage.api.documents.assignment import Assignment
from autostage.runtime.data.samples import evaluation_samples, training_samples
from autostage.runtime.identity.code import module_digests
from autostage.runtime.identity.optimizer import optimizer_settings
from autostage.runtime.identity.samples import probe
from autostage.runtime.model.deferred_init import build_skeleton
from autostage.runtime.output.identity import DataProbe, Identity, settings_of
from autostage.runtime.training import Training
from autostage.runtime.weights.loading import model_identity, probe_files


class Job:
    def __init__(self, assignment: Assignment, training: Training) -> None:
        self.assignment, self.training, spec = assignment, training, assignment.spec
        optimizer = optimizer_settings(training)
        follows_evaluation = optimizer.watches_plateaus and training.eval_dataset is not None
        datasets = ["dataset", "eval_dataset"] if follows_evaluation else ["dataset"]
        self.identity = Identity(
            entrypoint=spec.entrypoint,
            params=json.loads(spec.model_dump_json(include={"params"}))["params"],
            settings=settings_of(spec, follows_evaluation),
            code=module_digests(spec.entrypoint),
            data={name: self._probe(name) for name in datasets},
            weights=None if training.weights is None else probe_files(training.weights),
            optimizer=optimizer.values,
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
