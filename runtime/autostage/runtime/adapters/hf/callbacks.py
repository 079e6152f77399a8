"""What becomes of a Trainer's callbacks."""

import dis
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.step_clock import StepClock
from autostage.runtime.adapters.hf.callback_states import CallbackStates
from autostage.runtime.user_code.references import codes_in

_BUILT_IN = {"DefaultFlowCallback", "ProgressCallback", "PrinterCallback", "NotebookProgressCallback"}
_TRACKERS = {"TensorBoardCallback": "tensorboard", "WandbCallback": "wandb", "MLflowCallback": "mlflow"}
_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_OBSERVERS = ("on_log", "on_evaluate")
_NOT_IN_TRAINING = ("on_init_end", "on_predict", "on_push_begin")
_ON_ONE_RANK = {
    *("model", "optimizer", "lr_scheduler", "trainer", "train_dataloader", "eval_dataloader"),
    *("should_save", "should_evaluate", "should_epoch_stop"),
}
"""A callback runs in one process, which holds only a part of the training."""


@dataclass
class TrainerCallbackPlan:
    """A Trainer's callbacks, sorted by what takes their place."""

    trackers: list[str] = field(default_factory=list)
    patience: int | None = None
    observers: list[Any] = field(default_factory=list)
    """Those that only look at logs and evaluations."""

    @classmethod
    def of(cls, callbacks: list[Any]) -> "TrainerCallbackPlan":
        plan = cls()
        for callback in callbacks:
            name, is_theirs = type(callback).__name__, type(callback).__module__.startswith("transformers.")
            if is_theirs and name in _TRACKERS:
                plan.trackers = sorted({*plan.trackers, _TRACKERS[name]})
            elif type(callback) is EarlyStoppingCallback:
                if callback.early_stopping_threshold:
                    raise refused("EarlyStoppingCallback's early_stopping_threshold", "leave it at 0")
                plan.patience = callback.early_stopping_patience
            elif is_theirs and name not in _BUILT_IN:
                raise refused(
                    name, "set report_to to tensorboard, wandb or mlflow, or use on_log in a callback"
                )
            elif not is_theirs:
                _require_observer(callback)
                plan.observers.append(callback)
        return plan


def _require_observer(callback: Any) -> None:
    for event in _EVENTS:
        method, name = getattr(callback, event, None), f"{type(callback).__name__}.{event}"
        if event in _NOT_IN_TRAINING or getattr(method, "__func__", method) in (
            None,
            vars(TrainerCallback)[event],
        ):
            continue
        if event not in _OBSERVERS:
            raise refused(f"the callback {name}", "a callback may have on_log and on_evaluate only")
        own = getattr(method, "__code__", None)
        for code in codes_in(own) if own else ():
            for op in dis.get_instructions(code):
                for word in op.argval if isinstance(op.argval, tuple) else [op.argval]:
                    if isinstance(word, str) and word.lstrip("_") in _ON_ONE_RANK:
                        raise refused(f"using `{word}` in {name}", "it may read the logs, and stop training")


class CallbackObservers:
    """`Training.on_metrics`: calls `on_log` and `on_evaluate` when the Trainer would."""

    def __init__(
        self,
        trainer: Any,
        callbacks: list[Any],
        settings: TrainingSettings,
        epoch_steps: int,
        clock: StepClock,
    ) -> None:
        self._args, self._callbacks, self._tokenizer = trainer.args, list(callbacks), trainer.processing_class
        self._states = CallbackStates(
            self._callbacks, clock, self._args.restore_callback_states_from_checkpoint
        )
        self._state = TrainerState(
            max_steps=settings.last_step,
            num_train_epochs=math.ceil(settings.last_step / epoch_steps),
            train_batch_size=trainer.args.per_device_train_batch_size,
        )
        self._state.compute_steps(trainer.args, settings.last_step)
        self._control, self._losses, self._epoch_steps = TrainerControl(), list[float](), epoch_steps
        self._on_metrics: Callable[..., object] | None = None

    def follow(self, on_metrics: Callable[..., object] | None) -> None:
        """Keeps an `on_metrics` that the script has set on the Training."""
        self._on_metrics = on_metrics._on_metrics if isinstance(on_metrics, CallbackObservers) else on_metrics

    def __call__(self, step: int, values: dict[str, float]) -> object:
        with self._states.kept(step):
            self._advance(step, values, self._callbacks)
        answer = self._on_metrics(step, values) if self._on_metrics else False
        return bool(self._control.should_training_stop) or answer

    def replay(self, step: int, values: dict[str, float]) -> None:
        """Brings the state past a step of an earlier attempt, which the callbacks have seen then.

        A step is saved before they see it, so those whose state is kept may have to see the last one again.
        """
        with self._states.kept(step) as behind:
            self._advance(step, values, behind)
        self._control = TrainerControl()

    def _advance(self, step: int, values: dict[str, float], callbacks: list[Any]) -> None:
        state, args = self._state, self._args
        state.epoch, state.global_step = step / self._epoch_steps, step
        self._losses.append(values["loss"])
        interval = {"steps": state.logging_steps, "epoch": self._epoch_steps, "no": 0}[
            args.logging_strategy.value
        ]
        evaluation = {name: value for name, value in values.items() if name.startswith("eval_")}
        if (interval and step % interval == 0) or (step == 1 and args.logging_first_step):
            trained = {name: value for name, value in values.items() if name not in evaluation}
            self._log(callbacks, {**trained, "loss": sum(self._losses) / len(self._losses)})
            self._losses.clear()
        if evaluation:
            self._log(callbacks, evaluation := {**evaluation, "epoch": state.epoch})
            self._call(callbacks, "on_evaluate", metrics=evaluation)
            self._note_best(evaluation)

    def _note_best(self, evaluation: dict[str, float]) -> None:
        state, metric = self._state, self._args.metric_for_best_model or ""
        if (value := evaluation.get(f"eval_{metric.removeprefix('eval_')}")) is not None:
            sign = -1 if self._args.greater_is_better else 1
            if state.best_metric is None or sign * value < sign * state.best_metric:
                state.best_metric, state.best_global_step = value, state.global_step

    def _log(self, callbacks: list[Any], logs: dict[str, float]) -> None:
        self._state.log_history.append({**logs, "step": self._state.global_step})
        self._call(callbacks, "on_log", logs=logs)

    def _call(self, callbacks: list[Any], event: str, **values: Any) -> None:
        absent = dict.fromkeys(("model", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))
        for method in filter(None, (getattr(callback, event, None) for callback in callbacks)):
            control = method(
                self._args, self._state, self._control, processing_class=self._tokenizer, **absent, **values
            )
            self._control = control or self._control
