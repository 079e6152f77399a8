"""A Trainer's `compute_loss` and `prediction_step`, as `Training.loss`."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from autostage.runtime.adapters.common.batches import first_tensor
from autostage.runtime.adapters.common.opaque import unreachable
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.step_clock import StepClock
from autostage.runtime.adapters.hf.accumulation import Accumulation
from autostage.runtime.adapters.hf.predictions import prediction_rows
from autostage.runtime.adapters.hf.trl_parts import TrlMetric, gathered
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.model.with_reference import WithReference
from autostage.runtime.user_code.plain_numbers import numbers_in
from autostage.runtime.user_code.references import is_job_module, namespace_of, reachable


class StateInLoss:
    """`trainer.state` inside the loss."""

    def __init__(self, clock: StepClock) -> None:
        self._clock, self.max_steps, self.steps_in_epoch = clock, 0, 1
        self.is_world_process_zero = self.is_local_process_zero = True

    @property
    def global_step(self) -> int:
        return self._clock.step("state.global_step")

    @property
    def epoch(self) -> float:
        return self._clock.step("state.epoch") / self.steps_in_epoch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refused(f"reading state.{name} in the loss", "it has global_step, epoch and max_steps")


class _OneDevice:
    """`trainer.accelerator` inside the loss, which is written for the whole batch on one device."""

    gather = gather_for_metrics = staticmethod(gathered)

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def unwrap_model(self, model: nn.Module, *_: Any, **__: Any) -> nn.Module:
        return model

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._accelerator, name)


class TrainerLoss:
    """Runs the methods of `trainer`, which is the adapter's own copy, on the model of a pass."""

    def __init__(
        self,
        trainer: Any,
        skeleton: nn.Module,
        frozen: list[str],
        accumulation: Accumulation,
        clock: StepClock,
    ) -> None:
        """`frozen` names the trainer's attributes that are in the skeleton's `reference`."""
        self._trainer, self._frozen, self._accumulation = trainer, frozen, accumulation
        self._own_code = _own_code(trainer)
        self._kept_modules = _kept_modules(self._own_code, trainer, skeleton)
        self.with_predictions = False
        self.state = trainer.state = StateInLoss(clock)
        trainer.accelerator, trainer.current_gradient_accumulation_steps = _OneDevice(trainer.accelerator), 1
        trainer.is_in_train, trainer.callback_handler = True, None
        if getattr(trainer._get_num_items_in_batch, "__func__", None) is Trainer._get_num_items_in_batch:
            trainer._get_num_items_in_batch = MethodType(_count_labels, trainer)
        if trainer.label_smoother is not None:
            trainer.label_smoother = _dividing_once(trainer.label_smoother)

    def as_function(self) -> Callable[[nn.Module, Any], dict[str, Any]]:
        """Returns the loss in a form that shows the runtime the script's own state, and not the library's."""
        compute = unreachable(self)
        trainer, function = (
            (self._trainer, self._trainer.compute_loss_func) if self._own_code else (None, None)
        )

        def loss(model: nn.Module, batch: Any) -> dict[str, Any]:
            _ = trainer, function  # The tracer watches the closure for changes.
            return compute(model, batch)

        if self._own_code:
            vars(loss)["__wrapped__"] = (self._trainer, *self._own_code)
            loss.__module__ = getattr(self._own_code[0], "__module__", __name__)
        return loss

    def __call__(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        trainer, logged, rows = self._trainer, dict[str, Any](), {}
        device, inputs = first_tensor(batch).device, copy.copy(batch)
        with self._running(model, device, logged), self._watching_numbers():
            if model.training:
                inputs = trainer._prepare_inputs(inputs)
                items = trainer._get_num_items_in_batch([inputs], device)
                with self._accumulation.checking(inputs, items), trainer.compute_loss_context_manager():
                    loss = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items)
                if (factor := self._accumulation.factor) != 1:
                    loss = loss * factor
            else:
                loss, predictions, labels = trainer.prediction_step(
                    trainer.model, inputs, not self.with_predictions
                )
                if loss is None:
                    raise refused("an eval_dataset without labels", "add them, or set label_names")
                if self.with_predictions:
                    rows = prediction_rows(trainer, batch, predictions, labels)
            self._take_trl_metrics(logged)
        return {**logged, **rows, "loss": loss}

    @contextlib.contextmanager
    def _running(self, model: Any, device: torch.device, logged: dict[str, Any]) -> Iterator[None]:
        """Gives the trainer the pass's model, device and log for a while."""
        trainer, changes = self._trainer, dict[str, Any]()
        trained = model.model if isinstance(model, WithReference) else model
        changes |= {"model": trained, "model_wrapped": trained}
        for name in self._frozen:
            changes[name] = model.reference if len(self._frozen) == 1 else model.reference[name]
        changes["log"] = lambda logs, *_: logged.update(logs)
        if hasattr(trainer, "_metrics"):
            changes["_metrics"] = defaultdict(lambda: defaultdict(list))
        trainer.accelerator.device = vars(trainer.args)["_setup_devices"] = device
        before = {name: vars(trainer)[name] for name in changes if name in vars(trainer)}
        kept = [(module, vars(module)) for module in self._kept_modules.values()]
        vars(trainer).update(changes)
        for path, module in self._kept_modules.items():
            module.__dict__ = vars(model.get_submodule(path))
        try:
            yield
        finally:
            for module, attributes in kept:
                module.__dict__ = attributes
            del trainer.log
            vars(trainer).update(before)

    def _take_trl_metrics(self, logged: dict[str, Any]) -> None:
        for by_name in getattr(self._trainer, "_metrics", {}).values():
            for name, values in by_name.items():
                if values and name != "num_tokens":
                    logged[name] = values[-1].tensor if isinstance(values[-1], TrlMetric) else values[-1]

    @contextlib.contextmanager
    def _watching_numbers(self) -> Iterator[None]:
        """The tracer looks into the closure of `Training.loss`, not into that of the script's function."""
        function = self._trainer.compute_loss_func if torch.compiler.is_exporting() else None
        found = numbers_in([function], lambda value: isinstance(value, nn.Module | torch.Tensor | Trainer))
        numbers = [number for number in found if not isinstance(number.now(), torch.Tensor)]
        yield
        if any(number.now() != number.value for number in numbers):
            raise Uncapturable("compute_loss_func keeps a number from one pass to the next")


def _count_labels(trainer: Any, batches: list[Any], _device: torch.device) -> torch.Tensor | None:
    """`num_items_in_batch` as a plain sum, which the runtime recognises and takes over the whole batch."""
    (batch,) = batches
    is_wanted = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    if not (is_wanted and isinstance(labels := batch.get("labels"), torch.Tensor)):
        return None
    if "shift_labels" in batch:
        labels = batch["shift_labels"]
    elif getattr(trainer, "_loss_shifts_labels", False):
        labels = labels[..., 1:]
    return (labels != -100).sum()


def _dividing_once(smoother: Any) -> Callable[..., torch.Tensor]:
    """The smoother divides by a multiple of the count of labels, which would not be seen as a mean."""

    def smooth(
        outputs: Any, labels: torch.Tensor, shift_labels: bool = False, **options: Any
    ) -> torch.Tensor:
        if (count := options.get("num_items_in_batch")) is None:
            count = ((labels[..., 1:] if shift_labels else labels) != smoother.ignore_index).sum()
        return smoother(outputs, labels, shift_labels=shift_labels, num_items_in_batch=1) / count

    return smooth


def _own_code(trainer: Any) -> list[Any]:
    """Returns the script's classes and functions that take part in the loss."""
    classes = [kind for kind in type(trainer).__mro__ if is_job_module(namespace_of(kind))]
    functions = vars(trainer).get("compute_loss"), trainer.compute_loss_func
    return [*filter(callable, functions), *classes]


def _kept_modules(own_code: list[Any], trainer: Any, skeleton: nn.Module) -> dict[str, nn.Module]:
    """Returns the parts of the script's model that its loss reaches by a variable or an attribute."""
    paths = {id(module): path for path, module in skeleton.named_modules()}
    weights = {id(weight): name for name, weight in skeleton.named_parameters()}
    methods = [item for kind in own_code if isinstance(kind, type) for item in vars(kind).values()]
    own = [value for value in vars(trainer).values() if isinstance(value, nn.Module | nn.Parameter)]
    roots = [*(each for each in own_code if not isinstance(each, type)), *methods]
    roots += [value for value in own if value is not trainer.model] if own_code else []
    kept = {}
    closed = (type, Trainer, torch.optim.Optimizer)
    for value, _ in reachable(roots, lambda value: id(value) in paths or issubclass(type(value), closed)):
        if id(value) in weights:
            raise refused(
                f"keeping the weight {weights[id(value)]} in a variable for the loss",
                "take it from the `model` argument of compute_loss",
            )
        if id(value) in paths:
            kept[paths[id(value)]] = value
    return kept
