"""Joins a script's settings with the manifest's, and refuses those on which they disagree."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest, TrainingSettings
from autostage.runtime.entrypoint import may_have_devices


class Stated(NamedTuple):
    """The value that a script has for one field of `spec.training`."""

    source: str
    """The script's setting, as its author would write it."""
    value: Any
    is_default: bool = False
    """A library's default gives way to a value in the manifest."""


def disagreement(source: str, manifest: str, remedy: str) -> UserError:
    return UserError(f"the script has {source}, and the manifest {manifest}; {remedy}", "InvalidEntrypoint")


def agreed(settings: TrainingSettings, stated: Mapping[str, Stated]) -> TrainingSettings:
    """Returns the settings with the script's values for the fields that the manifest leaves at the default.

    The API server writes defaults into a job, so a default cannot be told from an unset field.
    """
    update = {}
    for name, (source, value, is_default) in stated.items():
        field, ours = TrainingSettings.model_fields[name], getattr(settings, name)
        if ours == field.default:
            update[name] = value
        elif name == "keep_best" and _is_same_rule(ours, value):
            update[name] = ours.model_copy(update={"patience": ours.patience or value.patience})
        elif not is_default and (set(ours) != set(value) if name == "log_to" else ours != value):
            shown = settings.model_dump(mode="json", include={name}, by_alias=True)[field.alias or name]
            raise disagreement(source, f"training.{field.alias}: {shown}", "set it in one place only")
    return settings.model_copy(update=update)


def _is_same_rule(one: KeepBest, other: KeepBest) -> bool:
    same_metric = one.metric.removeprefix("eval_") == other.metric.removeprefix("eval_")
    same_patience = not (one.patience and other.patience) or one.patience == other.patience
    return same_metric and same_patience and (one.mode or "min") == (other.mode or "min")


def require_precision(settings: TrainingSettings, precision: Stated) -> None:
    if precision.value != settings.precision and not precision.is_default:
        raise disagreement(
            precision.source,
            f"training.precision: {settings.precision}",
            f"set training.precision to {precision.value}, or change the script",
        )


def require_length(
    settings: TrainingSettings, epoch_steps: int | None, steps: Stated | None, epochs: Stated | None
) -> None:
    """Raises unless the job ends where the script would, which is at the earlier of its limits."""
    limits = []
    if steps:
        limits.append((steps.value, steps.source, f"training.steps to {steps.value}"))
    if epochs and epoch_steps:
        count = math.ceil(Fraction(str(epochs.value)) * epoch_steps)
        limits.append((count, epochs.source, f"training.epochs to {epochs.value}"))
    elif epochs and not steps:
        raise UserError(
            f"the script has {epochs.source}, and its data set has no length; give it __len__, or remove "
            "that setting and set training.steps",
            "InvalidEntrypoint",
        )
    if limits:
        count, source, change = min(limits)
        if settings.last_step != count:
            length = f"epochs: {settings.epochs:g}" if settings.epochs else f"steps: {settings.steps}"
            raise disagreement(source, f"training.{length}", f"set {change}, or remove it from the script")


def steps_between_evaluations(settings: TrainingSettings, epoch_steps: int, epochs: float) -> int | None:
    """Returns `training.evalEverySteps` for an interval in epochs. A job with epochs evaluates after each."""
    if epochs == 1 and settings.epochs:
        return None
    return max(1, int(epochs * epoch_steps))


@dataclass
class ScriptBatch:
    """How a script makes up the samples of one step."""

    size: int
    """The samples in one forward pass."""
    accumulation: int
    source: str
    devices: int | None = None
    """How many devices it runs on, if it says so."""

    def count_groups(self, settings: TrainingSettings) -> int:
        """Returns how many of the script's forward passes make the manifest's batch, or raises."""
        total, own = settings.global_batch_size, self.size * self.accumulation
        devices, rest = divmod(total, own)
        if self.devices:
            fits, own = devices == self.devices, own * self.devices
        else:
            fits = devices == 1 or settings.micro_batch_size == self.size or may_have_devices(devices)
        if rest or not fits:
            each = "" if self.devices else " on each device"
            raise disagreement(
                f"a batch size of {own}{each} ({self.source})",
                f"training.globalBatchSize: {total}",
                f"set globalBatchSize to {own}, or change the script so that the product is {total}",
            )
        if settings.micro_batch_size not in (None, self.size):
            raise disagreement(
                f"a batch size of {self.size} in each pass ({self.source})",
                f"training.microBatchSize: {settings.micro_batch_size}",
                "remove microBatchSize; to limit memory, pin parallelism.microbatches instead",
            )
        return total // self.size

    def require_groups(self, settings: TrainingSettings) -> None:
        """For a loss that may depend on how its samples are grouped."""
        if settings.global_batch_size != self.size and not settings.micro_batch_size:
            raise disagreement(
                f"a loss that is averaged over groups of {self.size} samples ({self.source})",
                f"takes it over all {settings.global_batch_size}",
                f"set training.microBatchSize to {self.size}, or give the script that one batch size",
            )
