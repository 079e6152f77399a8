"""What becomes of each argument and callback of a Lightning `Trainer`."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

from autostage.api.errors import UserError
from autostage.api.resources.job import KeepBest, TrainingSettings
from autostage.runtime.adapters.common.agreement import (
    Stated,
    require_length,
    require_precision,
    steps_between_evaluations,
)
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.lit.loggers import TRACKERS, tracker_variables

ARGUMENTS = "_autostage_arguments"
"""The attribute of a Trainer that holds the arguments that it was made with."""

HONOURED = {
    *("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision"),
    *("val_check_interval", "check_val_every_n_epoch", "limit_val_batches", "callbacks", "logger"),
    *("deterministic", "benchmark", "devices", "num_nodes", "min_epochs", "min_steps"),
}
REPLACED = {
    *("accelerator", "strategy", "use_distributed_sampler", "sync_batchnorm", "inference_mode"),
    *("num_sanity_val_steps", "log_every_n_steps", "enable_checkpointing", "enable_progress_bar"),
    *("enable_model_summary", "enable_autolog_hparams", "default_root_dir", "barebones"),
    *("limit_test_batches", "limit_predict_batches"),
}
"""These concern speed, placement or the keeping of records, or play no part in `fit`."""
_REMEDIES = {
    "gradient_clip_algorithm": "gradients are clipped by their norm",
    "limit_train_batches": "give a smaller data set, or set training.steps",
    "overfit_batches": "give a smaller data set",
    "fast_dev_run": "use `autostage verify`, or set training.steps",
    "max_time": "set spec.activeDeadlineSeconds",
    "profiler": "use `autostage report`",
}
_LIKE_THE_DEFAULT = {"gradient_clip_algorithm": "norm", "limit_train_batches": 1.0}
_PRECISIONS = {"32": "fp32", "32-true": "fp32", "bf16": "bf16", "bf16-mixed": "bf16"}
_DISPLAYS = {
    *("TQDMProgressBar", "RichProgressBar", "ModelSummary", "RichModelSummary"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"),
}
"""metrics.jsonl and the job's status take their place."""


def on_host(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for a Trainer that looks for no device."""
    placing = ("strategy", "num_nodes", "sync_batchnorm", "precision", "plugins", "profiler")
    kept = {name: value for name, value in arguments.items() if name not in placing}
    return {**kept, "accelerator": "cpu", "devices": 1}


def is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


@dataclass
class FitArguments:
    """The arguments that a script gave its Trainer, checked. Without a Trainer there are none."""

    given: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, trainer: Any) -> "FitArguments":
        if trainer is None:
            return cls()
        if ARGUMENTS not in getattr(trainer, "__dict__", {}):
            raise UserError(
                "Training.from_lightning's third argument must be a Lightning Trainer that is made in the "
                "entrypoint's module",
                "InvalidEntrypoint",
            )
        if not is_lightnings(type(trainer)):
            raise refused(f"the subclass {type(trainer).__name__}", "pass a plain Trainer")
        defaults = inspect.signature(type(trainer).__init__).parameters
        given = {name: value for name, value in vars(trainer)[ARGUMENTS].items() if value is not None}
        for name, value in given.items():
            usual = defaults[name].default, _LIKE_THE_DEFAULT.get(name)
            is_usual = any(value == each and type(value) is type(each) for each in usual) or not value
            if name not in HONOURED | REPLACED and not is_usual:
                raise refused(f"Trainer({name}={value!r})", _REMEDIES.get(name, "leave it unset"))
        return cls(given)

    @property
    def accumulation(self) -> int:
        return self.given.get("accumulate_grad_batches", 1)

    @property
    def devices(self) -> int | None:
        """How many devices the script names, or None if it takes what it finds."""
        named = self.given.get("devices", "auto")
        if isinstance(named, str) and "," in named:
            named = named.strip(",").split(",")
        if named in ("auto", "-1", -1):
            return None
        return (len(named) if isinstance(named, list | tuple) else int(named)) * self.given.get(
            "num_nodes", 1
        )

    @property
    def tracker_variables(self) -> dict[str, str]:
        loggers = filter(_tracker, _listed(self.given.get("logger")))
        return {name: value for logger in loggers for name, value in tracker_variables(logger).items()}

    def validation_samples(self, length: int | None, batch_size: int) -> int | None:
        """Returns how many samples `limit_val_batches` leaves, or None for all."""
        limit = self.given.get("limit_val_batches", 1.0)
        if isinstance(limit, int) or not limit:
            return int(limit) * batch_size
        return None if limit == 1 else int(limit * math.ceil((length or 0) / batch_size)) * batch_size

    def check_against(self, settings: TrainingSettings, epoch_steps: int | None) -> None:
        """Raises if the script and the manifest disagree on a setting that only the manifest can make."""
        steps, epochs = (
            self._stated(name, value) if (value := self.given.get(name, -1)) >= 0 else None
            for name in ("max_steps", "max_epochs")
        )
        require_length(settings, epoch_steps, steps, epochs)
        if precision := self.given.get("precision"):
            if str(precision) not in _PRECISIONS:
                raise refused(f"Trainer(precision={precision!r})", "use 32-true or bf16-mixed")
            require_precision(settings, self._stated("precision", _PRECISIONS[str(precision)]))

    def check_minimum(self, settings: TrainingSettings, epoch_steps: int | None) -> None:
        """Raises if the job could end before `min_steps` or `min_epochs`."""
        earliest, interval = settings.last_step, settings.eval_every_steps or epoch_steps
        if settings.keep_best and settings.keep_best.patience and interval:
            earliest = min(earliest, (settings.keep_best.patience + 1) * interval)
        for name, unit in (("min_steps", 1), ("min_epochs", epoch_steps or math.inf)):
            if self.given.get(name) and self.given[name] * unit > earliest:
                raise refused(
                    f"Trainer({name}={self.given[name]}) in a job that may end after {earliest} steps",
                    "remove it, or raise the job's length or its patience",
                )

    def stated_settings(
        self, settings: TrainingSettings, epoch_steps: int | None, evaluates: bool, callbacks: list[Any]
    ) -> dict[str, Stated]:
        """Returns the script's values for the fields of `spec.training`. `callbacks` are the module's own."""
        found = _of_callbacks([*_listed(self.given.get("callbacks")), *callbacks], settings, epoch_steps)
        if "gradient_clip_val" in self.given:
            limit = float(self.given["gradient_clip_val"])
            found["max_grad_norm"] = self._stated("gradient_clip_val", limit if limit > 0 else None)
        if trackers := sorted({*filter(None, map(_tracker, _listed(self.given.get("logger"))))}):
            found["log_to"] = Stated(f"loggers for {', '.join(trackers)}", trackers)
        if evaluates and (every := self._evaluation_interval(settings, epoch_steps)):
            found["eval_every_steps"] = every
        return found

    def _evaluation_interval(self, settings: TrainingSettings, epoch_steps: int | None) -> Stated | None:
        within, epochs = (
            self.given.get("val_check_interval", 1.0),
            self.given.get("check_val_every_n_epoch", 1),
        )
        if type(within) is int and epochs == 1:
            if within % self.accumulation:
                raise refused(f"val_check_interval={within}", "make it a multiple of accumulate_grad_batches")
            return self._stated("val_check_interval", within // self.accumulation)
        if type(within) is not float or (within != 1 and epochs != 1):
            raise refused(f"this val_check_interval={within!r}", "remove it, and set training.evalEverySteps")
        if not epoch_steps:
            return None
        every = steps_between_evaluations(settings, epoch_steps, within * epochs)
        if within * epochs == 1:
            return Stated("validation after each epoch", every, is_default=True)
        return self._stated("val_check_interval" if within != 1 else "check_val_every_n_epoch", every)

    def _stated(self, name: str, value: Any) -> Stated:
        return Stated(f"Trainer({name}={self.given[name]!r})", value)


def _tracker(logger: Any) -> str | None:
    name = type(logger).__name__
    if logger is True or (is_lightnings(type(logger)) and name in {"CSVLogger", *TRACKERS}):
        return TRACKERS.get(name)
    raise refused(f"the logger {name}", "use TensorBoard, W&B or MLflow, or set on_metrics on the Training")


def _of_callbacks(
    callbacks: list[Any], settings: TrainingSettings, epoch_steps: int | None
) -> dict[str, Stated]:
    found, rules, patience = {}, set(), None
    for callback in callbacks:
        name = type(callback).__name__ if is_lightnings(type(callback)) else None
        if name == "EarlyStopping":
            for option in ("min_delta", "stopping_threshold", "divergence_threshold"):
                if getattr(callback, option):
                    raise refused(f"EarlyStopping({option}=...)", "leave it unset")
            patience = max(callback.patience, 1)
        elif name == "ModelCheckpoint":
            if callback.monitor and callback.save_top_k not in (0, 1):
                raise refused(
                    "ModelCheckpoint(save_top_k=...) with a monitor", "set it to 1; one best model is kept"
                )
            if callback._train_time_interval:
                raise refused(
                    "ModelCheckpoint(train_time_interval=...)", "remove it; the default is 10 minutes"
                )
            every = callback._every_n_train_steps
            if epoch_steps and callback._every_n_epochs > 1:
                every = callback._every_n_epochs * epoch_steps
            if every:
                found["checkpoint_every_steps"] = Stated(f"a ModelCheckpoint every {every} steps", every)
            if callback.save_top_k == -1:
                found["keep_checkpoints"] = Stated("ModelCheckpoint(save_top_k=-1)", settings.last_step)
        elif name not in _DISPLAYS:
            raise refused(
                f"the callback {type(callback).__name__}", "to watch or stop training, use on_metrics"
            )
        if monitor := getattr(callback, "monitor", None):
            rules.add((monitor, callback.mode))
    if len(rules) > 1:
        raise refused("callbacks with different monitors", "let them watch one value")
    for metric, mode in rules:
        rule = KeepBest(metric=metric, mode=mode, patience=patience)
        found["keep_best"] = Stated(f"a callback with monitor={metric!r}", rule)
    return found
