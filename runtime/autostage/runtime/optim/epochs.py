"""The length of an epoch, which schedules and intervals count in."""

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.data.samples import training_samples
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user


def samples_per_epoch(training: Training, settings: TrainingSettings) -> int | None:
    """Returns how many samples count as an epoch, or None if the data set has no epochs."""
    if training.steps_per_epoch is None:
        return training_samples(training, settings).length
    with blame_user("Training.steps_per_epoch"):
        steps = training.steps_per_epoch(settings.global_batch_size)
    if steps is not None and not (isinstance(steps, int) and steps > 0):
        raise UserError(
            f"Training.steps_per_epoch returned {steps!r}; return a whole number above 0", "InvalidEntrypoint"
        )
    return steps and steps * settings.global_batch_size
