"""A LightningModule's `training_step` and `validation_step`, as `Training.loss` and `compute_metrics`."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from autostage.api.errors import UserError
from autostage.runtime.adapters.common.batches import first_tensor
from autostage.runtime.adapters.common.opaque import unreachable
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.step_clock import StepClock
from autostage.runtime.adapters.lit.hook_guard import HookGuard
from autostage.runtime.adapters.lit.hooks import overrides
from autostage.runtime.adapters.lit.metrics import (
    alone,
    divert_metrics,
    is_metric,
    outer_metrics,
    value_on_batch,
)
from autostage.runtime.adapters.lit.trainer_view import BatchIndex, TrainerView
from autostage.runtime.adapters.lit.validation_outputs import ValidationOutputs
from autostage.runtime.data.single_process import as_one_process
from autostage.runtime.model.modes import keep_modes

_MEANS = ("mean", "avg", torch.mean)
_PARTS = "_autostage_parts"


class ModuleSteps:
    """Calls a module's steps, and takes the place of its `log` and of its metrics meanwhile."""

    def __init__(self, view: TrainerView, clock: StepClock) -> None:
        self._view, self._clock, self._outputs = view, clock, ValidationOutputs()
        self._skeleton: Any = None
        self._guard: HookGuard | None = None
        self.needs_whole_set = False
        self._logged: dict[str, Any] | None = None
        self._updates: dict[str, list[Any]] = {}
        """The arguments that each metric has got in this pass."""
        self._logged_metrics: dict[str, str] = {}
        """The paths of the metrics that `validation_step` logs as objects, by name."""
        self._ended_metrics: list[Any] = []
        self._logged_losses: dict[str, torch.Tensor] = {}
        """What this pass has given to such metrics that average a loss."""
        self.monitor: str | None = None
        """The logged value that must be the evaluation's loss."""
        self.even_batch_size: int | None = None
        """The validation loader's batch size, if its last batch is full too."""
        self._validated_samples: int | None = None
        """How many samples the pass has, while `validation_step` runs."""

    def attach(self, module: Any) -> None:
        """Connects a new module."""
        parts = [part for part in module.modules() if hasattr(type(part), "log_dict")]
        # What changes in here, and in one process only, must not pass for a change of the module.
        own = {"log": unreachable(self._log), "optimizers": unreachable(self._optimizer)}
        for part in parts:
            vars(part).update(own, _trainer=weakref.proxy(self._view), all_gather=_gathered)
        vars(module)[_PARTS] = _Parts(parts)

    def use_skeleton(self, skeleton: Any) -> None:
        """The skeleton keeps its metrics, and ends each validation."""
        self._skeleton, self._guard = skeleton, None
        self.needs_whole_set = overrides(skeleton, "on_validation_epoch_end") or any(outer_metrics(skeleton))
        alone(skeleton)

    def take_over(self, module: Any) -> None:
        """Call it once the module has all its metrics and its modes, which Lightning trains it in."""
        divert_metrics(module, unreachable(self._metric_call))
        keep_modes(module)
        # Between passes, the outermost flag tells a training pass from a validation.
        vars(module)[_PARTS].mode, module.training = module.training, True

    def __call__(self, module: Any, batch: Any) -> dict[str, Any]:
        parts, trains = vars(module)[_PARTS], module.training
        self._view.training, self._view.validating = trains, not trains
        self._logged, self._updates = (logged := dict[str, Any]()), {}
        like = first_tensor(batch)
        for part in parts.modules:
            vars(part)["_device"] = like.device
        vars(module)["training"] = trains and parts.mode
        try:
            batch = self._transferred(module, batch, like.device)
            if trains:
                loss = self._training_loss(module, batch)
                return {**logged, "loss": loss}
            return self._validate(module, batch, like, logged)
        finally:
            vars(module)["training"] = trains
            self._logged, self._updates, self._logged_losses = None, {}, {}
            self._view.training, self._view.validating = True, False

    def compute_metrics(self, rows: dict[str, torch.Tensor]) -> dict[str, float]:
        """Gives the skeleton what the validation's passes left, and has it end the epoch."""
        module, rows = self._skeleton, {name[1:-1]: tensor for name, tensor in rows.items()}
        self._logged, self._view.training, self._view.validating = (logged := dict[str, Any]()), False, True
        if self._guard is None:
            scheduler = self._clock.scheduler("the optimizer")
            self._guard = HookGuard(module, scheduler and scheduler.optimizer)
        try:
            with self._guard.watching(), as_one_process(), torch.no_grad():
                module.on_validation_epoch_start()
                for updates, appended in self._outputs.unpack(rows):
                    for path, calls in updates.items():
                        for args, kwargs in calls:
                            module.get_submodule(path).update(*args, **kwargs)
                    for name, items in appended.items():
                        getattr(module, name).extend(items)
                for name, path in self._logged_metrics.items():
                    self._log(name, module.get_submodule(path))
                module.on_validation_epoch_end()
                # Lightning resets only these. Another may keep the best of all validations.
                while self._ended_metrics:
                    self._ended_metrics.pop().reset()
        finally:
            self._logged, self._view.training, self._view.validating = None, True, False
        return {name: float(value) for name, value in logged.items()}

    def _transferred(self, module: Any, batch: Any, device: torch.device) -> Any:
        for hook, args in (
            ("on_before_batch_transfer", (0,)),
            ("transfer_batch_to_device", (device, 0)),
            ("on_after_batch_transfer", (0,)),
        ):
            if owner := next((o for o in (self._view.datamodule, module) if overrides(o, hook)), None):
                batch = getattr(owner, hook)(batch, *args)
        return batch

    def _step(self, step: Callable[..., Any], batch: Any) -> Any:
        parameters = inspect.signature(step).parameters.values()
        takes_index = len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)
        result = step(batch, BatchIndex(self._view)) if takes_index else step(batch)
        return result.get("loss") if isinstance(result, Mapping) else result

    def _training_loss(self, module: Any, batch: Any) -> torch.Tensor:
        if not isinstance(loss := self._step(module.training_step, batch), torch.Tensor):
            raise refused("a training_step that returns no loss", "to skip a batch, multiply its loss by 0")
        return loss

    def _validate(
        self, module: Any, batch: Any, like: torch.Tensor, logged: dict[str, Any]
    ) -> dict[str, Any]:
        lists = _lists(module)
        before = {name: len(items) for name, items in lists.items()}
        self._validated_samples = like.shape[0]
        try:
            returned = self._step(module.validation_step, batch)
        finally:
            self._validated_samples = None
            appended = {
                name: items[before[name] :] for name, items in lists.items() if len(items) > before[name]
            }
            for name in appended:
                del lists[name][before[name] :]
        ends_epoch = overrides(module, "on_validation_epoch_end")
        left = self._updates, appended if ends_epoch else {}
        rows = self._outputs.pack(left, like) if self.needs_whole_set else {}
        loss = self._validation_loss({**logged, **self._logged_losses}, returned)
        if loss is None:
            self._logged, self._updates, self._view.validating = {}, {}, False
            loss = self._training_loss(module, batch)
        return {**logged, **{f"<{key}>": tensor for key, tensor in rows.items()}, "loss": loss}

    def _validation_loss(self, logged: dict[str, Any], returned: Any) -> torch.Tensor | None:
        if self.monitor and self.monitor not in logged:
            raise UserError(
                f"ReduceLROnPlateau has monitor={self.monitor!r}, and validation_step logs only "
                f"{', '.join(logged) or 'nothing'}; let it follow the loss that validation_step logs",
                "InvalidEntrypoint",
            )
        if name := self.monitor or min((name for name in logged if "loss" in name), key=len, default=None):
            return (
                logged[name] if isinstance(logged[name], torch.Tensor) else torch.scalar_tensor(logged[name])
            )
        return returned if isinstance(returned, torch.Tensor) and not returned.ndim else None

    def _log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if self._logged is None:
            raise refused(f"logging {name!r} outside of a step", "log it in training_step")
        if (reduction := options.get("reduce_fx", args[4] if len(args) > 4 else "mean")) not in _MEANS:
            raise refused(f"self.log({name!r}, reduce_fx={reduction!r})", "values are averaged over samples")
        if is_metric(value) and isinstance(value.compute, partial) and self._view.validating:
            self._logged_metrics[name] = path = value.compute.args[0]
            if type(value).__name__ == "MeanMetric" and (calls := self._updates.get(path)):
                given = next(iter(calls[-1][0]), None)
                if isinstance(given, torch.Tensor):
                    self._logged_losses[name] = given.mean() if given.ndim else given
            return
        if is_metric(value):
            self._ended_metrics += [] if isinstance(value.compute, partial) else [value]
            value = value.compute()
        self._check_weight(name, options.get("batch_size", args[9] if len(args) > 9 else None))
        if isinstance(value, torch.Tensor):
            if any(str(size) != "1" for size in value.shape):
                raise refused(f"logging {name!r}, which is not one number,", "log its mean")
            value = value.reshape(()) if value.ndim else value
        self._logged[name] = value

    def _check_weight(self, name: str, weight: Any) -> None:
        """Lightning weights each batch of a validation by `batch_size`. Here the plan decides the batches."""
        if weight is None or (samples := self._validated_samples) is None:
            return
        sizes = (samples, self.even_batch_size or samples)
        if not isinstance(weight, int | torch.SymInt) or not any(
            statically_known_true(weight == size) for size in sizes
        ):
            raise refused(
                f"self.log({name!r}, batch_size=...) with another number than the batch's samples",
                "remove batch_size: a mean over samples or tokens is taken over the whole validation set",
            )

    def _metric_call(self, path: str, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "reset":
            return None
        if method != "compute":
            self._updates.setdefault(path, []).append((args, kwargs))
        elif path in self._updates and not self._view.validating:
            args, kwargs = self._updates[path][-1]
        else:
            raise refused(
                f"{path}.compute() in this step", "log the metric itself, as in self.log(name, metric)"
            )
        return (
            None
            if method == "update"
            else value_on_batch(path, self._skeleton.get_submodule(path), args, kwargs)
        )

    def _optimizer(self, use_pl_optimizer: bool = True) -> Any:
        return self._view.optimizers[0]


class _Parts:
    """The LightningModules in a module. A list would look to the tracer like the module's own state."""

    def __init__(self, modules: list[Any]) -> None:
        self.modules = modules
        self.mode = True
        """The outermost module's `training`, as the script left it."""


def _lists(module: Any) -> dict[str, list[Any]]:
    return {name: value for name, value in vars(module).items() if type(value) is list}


def _gathered(values: Any, *_: Any, **__: Any) -> Any:
    """`all_gather`, for the one device that the module is written for."""
    return values
