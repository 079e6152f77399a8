"""When ReduceLROnPlateau is stepped, and with which loss. A single batch's is too noisy for it."""

from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.optim.epochs import samples_per_epoch
from autostage.runtime.training import Training


@dataclass
class PlateauStepper:
    """Steps a ReduceLROnPlateau with each evaluation's loss, or else with the mean training loss."""

    scheduler: ReduceLROnPlateau
    settings: TrainingSettings
    evaluates: bool
    epoch_samples: int | None

    @classmethod
    def of(cls, scheduler: Any, training: Training, settings: TrainingSettings) -> "PlateauStepper | None":
        """Returns None for any other scheduler. Refuses a job in which it would never be stepped."""
        if not isinstance(scheduler, ReduceLROnPlateau):
            return None
        evaluates, length = training.eval_dataset is not None, samples_per_epoch(training, settings)
        every, steps = settings.eval_every_steps, settings.last_step
        remedy = f"{'' if evaluates else 'give Training.eval_dataset, '}set training.evalEverySteps"
        if every and every > steps:
            problem, remedy = f"training.evalEverySteps is above the {steps} steps", "lower it"
        elif not every and not length:
            problem = "the data set has no length and so no epochs"
        elif not every and length and length > steps * settings.global_batch_size:
            problem = f"{steps} steps do not finish one epoch of {length} samples"
        elif scheduler.mode == "max" and not evaluates:
            problem, remedy = "with mode='max' it would wait for the training loss to rise", "use mode='min'"
        else:
            return cls(scheduler, settings, evaluates, length)
        raise UserError(
            f"ReduceLROnPlateau acts on evaluations or epochs, but {problem}; {remedy}, "
            "or use another scheduler",
            "InvalidEntrypoint",
        )

    def is_due(self, step: int) -> bool:
        if every := self.settings.eval_every_steps:
            return step % every == 0
        assert self.epoch_samples
        size = self.settings.global_batch_size
        return step * size // self.epoch_samples > (step - 1) * size // self.epoch_samples

    def after_step(self, step: int, loss: float) -> None:
        if self.evaluates:
            return
        # Among the scheduler's attributes, the sum is saved and restored with its state.
        total, steps = vars(self.scheduler).pop("epoch_loss", (0.0, 0))
        if self.is_due(step):
            self.scheduler.step((total + loss) / (steps + 1))
        else:
            vars(self.scheduler)["epoch_loss"] = [total + loss, steps + 1]

    def after_evaluation(self, step: int, loss: float) -> None:
        """Steps the scheduler if due.

        An extra last evaluation does not count, so a longer run stays the same.
        """
        if self.is_due(step):
            self.scheduler.step(loss)
