"""Computes a job's `RunIdentity`, and compares it with that of the run in its output folder."""

import json
from functools import cached_property

from autostage.api.documents.assignment import Assignment
from autostage.runtime.data.nondeterministic_seeds import shuffle_seeds
from autostage.runtime.data.samples import SampleStream, evaluation_samples, training_samples
from autostage.runtime.identity.code import module_digests
from autostage.runtime.identity.optimizer import optimizer_settings
from autostage.runtime.identity.samples import summarize_samples
from autostage.runtime.model.deferred_init import build_deferred
from autostage.runtime.output.identity import DataSummary, RunIdentity, settings_of
from autostage.runtime.training import Training
from autostage.runtime.weights.loading import model_identity, probe_files

_SLIGHT_NOISE, _MAX_NOISE = 0.3, 0.6
"""Relative to the distance between samples. The gap keeps a field near a limit from failing by chance."""
_NEW_ORDER = (
    "Training.dataset may come in another order, which would repeat some samples and lose others (give its "
    "shuffle and its noise a fixed seed, not one from the clock, the process id or the system)"
)


class IdentifiedJob:
    """A loaded job with its `RunIdentity`."""

    def __init__(self, assignment: Assignment, training: Training) -> None:
        self.assignment, self.training, spec = assignment, training, assignment.spec
        optimizer = optimizer_settings(training)
        follows_evaluation = optimizer.watches_plateaus and training.eval_dataset is not None
        datasets = ["dataset", "eval_dataset"] if follows_evaluation else ["dataset"]
        streams = {name: self._samples(name) for name in datasets}
        self.identity = RunIdentity(
            entrypoint=spec.entrypoint,
            params=json.loads(spec.model_dump_json(include={"params"}))["params"],
            settings=settings_of(spec, follows_evaluation),
            code=module_digests(spec.entrypoint),
            shuffle_seeds=shuffle_seeds(streams["dataset"]),
            data={name: self._summarize(samples) for name, samples in streams.items()},
            weights=None if training.weights is None else probe_files(training.weights),
            optimizer=optimizer.values,
        )

    @cached_property
    def model(self) -> str:
        """The model's `model_identity`. Computing it calls the model factory."""
        return model_identity(build_deferred(self.training.model, self.assignment.spec.training.seed).model)

    def differences_from(self, stored: RunIdentity) -> list[str]:
        """Returns a sentence for each way in which this job differs from the stored run."""
        found = stored.differences(self.identity)
        if (seeds := self.identity.shuffle_seeds) is None or (seeds and seeds != stored.shuffle_seeds):
            found.append(_NEW_ORDER)
        for name in stored.changed_samples(self.identity):
            now, again = self.identity.data[name], self._summarize(self._samples(name))
            if again.has_samples_of(now):
                found.append(f"the samples of Training.{name} have changed")
            # Each evaluation reads all of its samples, so their order does not count.
            elif (
                name == "dataset"
                and _NEW_ORDER not in found
                and not _keeps_order(stored.data[name], now, again)
            ):
                found.append(_NEW_ORDER)
        return found

    def _summarize(self, samples: SampleStream) -> DataSummary:
        return summarize_samples(samples, samples.dataset, self.assignment.code_dirs)

    def _samples(self, name: str) -> SampleStream:
        """Returns a data set's stream under seed 0, so that a new `training.seed` is not new data."""
        settings = self.assignment.spec.training.model_copy(update={"seed": 0})
        return (training_samples if name == "dataset" else evaluation_samples)(self.training, settings)


def _keeps_order(stored: DataSummary, now: DataSummary, again: DataSummary) -> bool:
    """Whether samples whose noise differs at each reading still come in the stored order.

    It needs a field that tells them apart despite the noise.
    """
    identifying = now.fields_in_order_of(again, _SLIGHT_NOISE)
    # An older record has no marks, so only this process's two readings can be compared.
    return bool(identifying) and (
        not stored.marks or identifying <= now.fields_in_order_of(stored, _MAX_NOISE)
    )
