"""Completes `spec.training` with what only the job's code knows."""

import math
from fractions import Fraction

from autostage.api.errors import UserError
from autostage.api.resources.job import MAX_COUNT, TrainingSettings
from autostage.runtime.optim.epochs import samples_per_epoch
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import blame_user

_CONFIGURABLE = {
    *("seed", "shuffle", "max_grad_norm", "checkpoint_every_steps", "keep_checkpoints"),
    *("eval_every_steps", "keep_best", "ema_decay", "log_to"),
}
"""What `Training.configure` may change. The operator acts on the others, and sees only the manifest."""


def resolve_settings(training: Training, settings: TrainingSettings) -> TrainingSettings:
    """Returns the settings to train with: `steps` is set, and `Training.configure` has had its say."""
    if settings.steps is None:
        settings = settings.model_copy(update={"steps": _steps_of_epochs(training, settings)})
    if training.configure is None:
        return settings
    with blame_user("Training.configure"):
        returned = training.configure(settings.model_copy(deep=True))
        if returned is None:
            return settings
        configured = TrainingSettings.model_validate(dict(returned))
    for name, field in TrainingSettings.model_fields.items():
        if name not in _CONFIGURABLE and getattr(configured, name) != getattr(settings, name):
            raise UserError(
                f"Training.configure changes training.{field.alias}, which only the manifest can set",
                "InvalidEntrypoint",
            )
    return configured


def require_evaluation_data(training: Training, settings: TrainingSettings) -> None:
    """Raises if the job asks for something that needs an evaluation, and has nothing to evaluate on."""
    needing = {
        "training.evalEverySteps": settings.eval_every_steps,
        "training.keepBest": settings.keep_best,
        "Training.compute_metrics": training.compute_metrics,
    }
    for name, value in needing.items():
        if value and training.eval_dataset is None:
            raise UserError(f"{name} is set, but the entrypoint gives no Training.eval_dataset")
    if settings.keep_best and not settings.eval_every_steps and not samples_per_epoch(training, settings):
        raise UserError(
            "training.keepBest compares evaluations, and a data set without a length has no epochs to "
            "evaluate after; set training.evalEverySteps"
        )


def _steps_of_epochs(training: Training, settings: TrainingSettings) -> int:
    if not (length := samples_per_epoch(training, settings)):
        raise UserError(
            "training.epochs needs a data set with a length; give it __len__, or set training.steps instead",
            "InvalidData",
        )
    # By its digits, since in binary 1.1 epochs of 100 samples would be a little more than 110.
    steps = math.ceil(Fraction(str(settings.epochs)) * length / settings.global_batch_size)
    if steps > MAX_COUNT:
        raise UserError(f"training.epochs comes to {steps:,} steps, and a job may have {MAX_COUNT:,}")
    return steps
