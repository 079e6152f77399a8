"""A run's identity as it is stored, and the differences between two. It imports no torch."""

import json
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from autostage.api.base import Contract
from autostage.api.resources.job import JobSpec, TrainingSettings

_SAME_RESULT = {
    *("steps", "compile", "fuse", "checkpoint_every_steps", "keep_checkpoints", "eval_every_steps"),
    *("epochs", "keep_best", "log_to", "loader_workers", "peer_timeout_seconds", "stall_timeout_seconds"),
}
"""Settings that leave each step's result as it is. Any other counts, a new one too."""
_TOLERANCE = 1e-4
"""Another CPU rounds the same preprocessing differently."""


class DataSummary(Contract):
    """A summary of a few samples of a data set, by which a later job sees whether the data has changed."""

    length: int | None
    digest: str
    """A hash of the samples' structure, shapes, integers and text."""
    floats: dict[str, list[float]]
    """For each field, the norm of its values and then some projections of them."""
    marks: dict[str, list[tuple[float, float]]] = {}
    """For each field, a point for each sample: two projections of the sample's values.

    Slight noise moves a point only slightly, so the points show whether the samples keep their order.
    """

    def fields_in_order_of(self, other: "DataSummary", noise: float) -> set[str]:
        """Returns the fields whose samples come in the same order in `other`, in spite of noise.

        Matching samples must be nearer to each other than `noise` times the distance between successive ones.
        """
        return {
            field
            for field, own in self.marks.items()
            if len(theirs := other.marks.get(field, [])) == len(own)
            and math.hypot(*map(math.dist, own, theirs))
            < noise * math.hypot(*(math.dist(*pair) for pair in pairwise(own)))
        }

    def has_samples_of(self, other: "DataSummary") -> bool:
        return (self.digest, self.floats.keys()) == (other.digest, other.floats.keys()) and all(
            abs(one - two) <= _TOLERANCE * own[0]
            for field, own in self.floats.items()
            for one, two in zip(own, other.floats[field], strict=True)
        )


class RunIdentity(Contract):
    """All that decides a run's result. By default a job resumes only a run with the same identity."""

    entrypoint: str
    params: dict[str, Any]
    settings: dict[str, Any]
    """Those of `spec.training` that change the result, unless they have their defaults."""
    code: dict[str, str]
    """A digest of each of the user's modules."""
    data: dict[str, DataSummary]
    """By the name of the data set's field in `Training`."""
    shuffle_seeds: str | None = ""
    """A digest of the data set's seeds that may come from the clock, or None if they cannot be compared."""
    weights: str | None
    """A probe of `Training.weights`."""
    optimizer: dict[str, str]
    """Its class and settings, which may come from a file or the environment. Empty if they are unknown."""

    def differences(self, now: "RunIdentity") -> list[str]:
        """Describes each change, except in the samples' values, which may be noise; see `changed_samples`."""
        found = _changed("", {"entrypoint": self.entrypoint}, {"entrypoint": now.entrypoint})
        found += _changed("params.", self.params, now.params)
        defaults = {field.alias or "": field.default for field in TrainingSettings.model_fields.values()}
        # Evaluation counts only where both are known to have a scheduler that follows it.
        ignored = {} if "eval_dataset" in self.data.keys() & now.data.keys() else {"evalEverySteps": None}
        found += _changed("training.", defaults | self.settings | ignored, defaults | now.settings | ignored)
        # A module that only one of them has was brought in by a change to another, or to a parameter.
        if edited := sorted(name for name, code in now.code.items() if self.code.get(name, code) != code):
            found.append(f"the code of {', '.join(edited[:5])} has changed")
        for name, value in now.optimizer.items():
            if self.optimizer.get(name, value) != value:
                found.append(f"the optimizer's {name} was {self.optimizer[name]} and is {value}")
        if self.weights != now.weights:
            found.append("Training.weights has changed")
        for name, probe in now.data.items():
            if (length := self.data.get(name, probe).length) != probe.length:
                found.append(f"the length of Training.{name} was {length} and is {probe.length}")
        return found

    def changed_samples(self, now: "RunIdentity") -> list[str]:
        """Returns the names of the data sets that have the same length but other samples."""
        both = ((name, self.data[name], probe) for name, probe in now.data.items() if name in self.data)
        return [name for name, old, new in both if old.length == new.length and not old.has_samples_of(new)]


def settings_of(spec: JobSpec, follows_evaluation: bool) -> dict[str, Any]:
    ignored = _SAME_RESULT - {"eval_every_steps"} if follows_evaluation else _SAME_RESULT
    return spec.training.model_dump(mode="json", exclude=ignored, exclude_defaults=True)


def _changed(prefix: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{prefix}{key} was {_shown(old, key)} and is {_shown(new, key)}"
        for key in sorted({*old, *new})
        if (key in old, old.get(key)) != (key in new, new.get(key))
    ]


def _shown(values: Mapping[str, Any], key: str) -> str:
    text = "unset" if values.get(key) is None else json.dumps(values[key])
    return text if len(text) <= 60 else f"{text[:57]}..."
