"""What a LightningModule or a DataModule finds as `self.trainer`."""

import math
from typing import Any

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.step_clock import StepClock

_CONSTANTS = {
    **dict.fromkeys(("global_rank", "local_rank", "node_rank"), 0),
    **dict.fromkeys(("sanity_checking", "testing", "predicting", "barebones", "fast_dev_run"), False),
    "is_global_zero": True,
    "num_nodes": 1,
    "progress_bar_callback": None,
}
_SIZES = ("max_steps", "max_epochs", "estimated_stepping_batches", "num_training_batches")
_REMEDIES = dict.fromkeys(("logger", "loggers"), "use self.log, and training.logTo")


class TrainerView:
    """Answers as a Trainer would that runs the job, and refuses by name what it cannot answer."""

    def __init__(self, datamodule: Any, clock: StepClock, devices: int, accumulation: int) -> None:
        self.datamodule, self._clock = datamodule, clock
        self._epoch_steps: int | None = None
        self.training, self.validating = True, False
        self.world_size = self.num_devices = devices
        self.accumulate_grad_batches = accumulation
        self.train_dataloader: Any = None
        self.guesses: list[str] | None = None
        """While this is a list, sizes that only the manifest gives are answered with 1, and noted here."""

    def configure(self, settings: TrainingSettings, epoch_steps: int | None) -> None:
        self._epoch_steps = epoch_steps
        self.max_steps = self.estimated_stepping_batches = settings.last_step
        self.gradient_clip_val = settings.max_grad_norm
        self.precision = {"fp32": "32-true", "bf16": "bf16-mixed"}[settings.precision]
        if epoch_steps:
            self.num_training_batches = epoch_steps * self.accumulate_grad_batches
            self.max_epochs = math.ceil(settings.last_step / epoch_steps)

    @property
    def global_step(self) -> int:
        return self._clock.step("global_step")

    @property
    def current_epoch(self) -> int:
        step = self._clock.step("current_epoch")
        # A validation still belongs to the epoch that it follows.
        return self._position(max(step - 1, 0) if self.validating else step)[0]

    @property
    def optimizers(self) -> list[Any]:
        return [self._scheduler("the optimizer").optimizer]

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return getattr(self._scheduler("the scheduler"), "configs", [])

    def batch_index(self) -> int:
        if self.accumulate_grad_batches > 1:
            raise refused("reading batch_idx while gradients are accumulated", "read self.global_step")
        return self._position(self._clock.step("batch_idx"))[1]

    def _position(self, step: int) -> tuple[int, int]:
        """Returns the epoch in which the next step begins, and how many steps of it are done."""
        return divmod(step, self._epoch_steps) if self._epoch_steps else (0, step)

    def _scheduler(self, asked_as: str) -> Any:
        if (scheduler := self._clock.scheduler(asked_as)) is None:
            raise refused(f"reading {asked_as} before the first step", "do that in configure_optimizers")
        return scheduler

    def __getattr__(self, name: str) -> Any:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _SIZES and self.guesses is not None:
            self.guesses.append(name)
            return 1
        if name.startswith("_") or name in ("to", "shape"):
            raise AttributeError(name)
        raise refused(f"reading trainer.{name} here", _REMEDIES.get(name, "pass the value to the module"))


class BatchIndex:
    """`batch_idx`, which is worked out only if the step uses it. Most steps do not."""

    def __init__(self, view: TrainerView) -> None:
        self._view = view

    def __index__(self) -> int:
        if self._view.validating:
            raise refused("reading batch_idx in validation_step", "the plan decides its batches")
        return self._view.batch_index()


def _as_int(operation: str) -> Any:
    def method(index: BatchIndex, *others: Any) -> Any:
        number = index.__index__()
        return getattr(float(number) if others and isinstance(others[0], float) else number, operation)(
            *others
        )

    return method


for _name in (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "mod", "rmod", "pow", "rpow", "neg", "and"),
    *("truediv", "rtruediv", "floordiv", "rfloordiv", "eq", "ne", "lt", "le", "gt", "ge"),
    *("bool", "int", "float", "str", "format", "hash"),
):
    setattr(BatchIndex, f"__{_name}__", _as_int(f"__{_name}__"))
