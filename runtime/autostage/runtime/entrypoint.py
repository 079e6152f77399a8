"""Imports and calls `spec.entrypoint`."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import reduce
from types import CodeType
from typing import Any

import torch

from autostage.api.documents.assignment import Assignment
from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.cuda.host_only import on_host, serve_gpu_job
from autostage.runtime.data.single_process import hide_launcher_variables
from autostage.runtime.settings import resolve_settings
from autostage.runtime.training import Training
from autostage.runtime.user_code.frames import as_user_error, blame_user
from autostage.runtime.user_code.references import codes_in, job_codes, name_job_package
from autostage.runtime.user_code.seeding import seed_host, seeded_entropy
from autostage.runtime.user_code.stale_models import remember
from autostage.runtime.weights.loading import with_stored_state

_PREPARATIONS = {"from_trainer": "hf", "from_lightning": "lit"}
"""The adapter whose `preparing()` must be in force while code that names this method runs."""

_device_counts: Sequence[int] | None = ()


def may_have_devices(count: int) -> bool:
    """Whether the job that is being loaded may have this many devices, or replicas."""
    return _device_counts is None or count in _device_counts


def load_training(assignment: Assignment) -> Training:
    """Imports the job's code and calls its entrypoint, seeded the same way in every process.

    It also completes the assignment's `spec.training`; see `resolve_settings`.
    """
    global _device_counts
    _enter(assignment.code_dirs)
    spec = assignment.spec
    _device_counts = [*range(spec.min_devices, spec.max_devices + 1), spec.parallelism.replicas or 1]
    # Every process must build the same data set, also when the entrypoint splits it at random.
    seed_host(spec.training.seed)
    name_job_package(spec.entrypoint)
    hide_launcher_variables()
    if spec.devices.type == "gpu":
        serve_gpu_job(spec.entrypoint)
    with on_host(), seeded_entropy():
        training = call_entrypoint(spec.entrypoint, spec.params)
        spec.training = resolve_settings(training, spec.training)
    factory = training.model

    def model() -> torch.nn.Module:
        with on_host(), seeded_entropy():
            return remember(_without_hub_kernels(factory()))

    training.model = model
    return training


def call_entrypoint(entrypoint: str, params: dict[str, Any]) -> Training:
    """Calls `module:function` with the job's params, and checks the `Training` that it returns."""
    with ExitStack() as stack:
        # A script may build its trainer as it is imported.
        prepared = _prepare(_codes_of_module(entrypoint), stack, set())
        function = _find(entrypoint)
        _prepare(job_codes([function]), stack, prepared)
        _check_params(function, entrypoint, params)
        with blame_user(f"the entrypoint {entrypoint}"):
            training = function(**params)
    _check(training, entrypoint)
    if training.weights is not None:
        training.model = with_stored_state(training.model, training.weights)
    return training


def call_for_trial(entrypoint: str, params: dict[str, Any], settings: dict[str, Any]) -> Training:
    """Returns the job for a run with `TrainingSettings.for_trial`. `settings` are those of its manifest.

    It evaluates nothing, which could outlast the run, and has no callback that might publish the result.
    """
    global _device_counts
    _device_counts = None  # A trial has other devices than its job.
    training = call_entrypoint(entrypoint, params)
    real = resolve_settings(training, TrainingSettings.model_validate(settings))
    kept = {"seed": real.seed, "shuffle": real.shuffle, "max_grad_norm": real.max_grad_norm}

    def configure(trial: TrainingSettings) -> TrainingSettings:
        if training.configure and trial.precision != real.precision:
            # A recipe picks its dtypes by the precision. A script that states one refuses any other.
            with suppress(UserError):
                training.configure(real.model_copy(update={"precision": trial.precision}))
        return trial.model_copy(update=kept)

    return replace(
        training,
        configure=configure,
        eval_dataset=None,
        compute_metrics=None,
        on_save=None,
        on_metrics=None,
    )


def _without_hub_kernels(model: Any) -> Any:
    """Keeps a model's layers as they were traced.

    On a GPU, `train()` and `eval()` of a model from `from_pretrained` would download others from the Hub.
    """
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if vars(module).get("_use_kernels"):
            vars(module)["_use_kernels"] = False
    return model


def _enter(code_dirs: Sequence[str]) -> None:
    sys.path[:0] = code_dirs
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    if code_dirs:
        os.chdir(code_dirs[0])


def _codes_of_module(entrypoint: str) -> Iterable[CodeType]:
    """Returns the code of the entrypoint's module without running it. `_find` reports any failure."""
    name = entrypoint.partition(":")[0]
    with suppress(Exception, SystemExit):
        loader: Any = getattr(importlib.util.find_spec(name), "loader", None)
        return list(codes_in(loader.get_code(name)))
    return []


def _prepare(codes: Iterable[CodeType], stack: ExitStack, done: set[str]) -> set[str]:
    """Enters the preparations that the code needs, and returns the methods that it names."""
    named = {name for code in codes for name in code.co_names if name in _PREPARATIONS}
    for method in sorted(named - done):
        # Without the library, the script's own import fails and is reported.
        with suppress(ModuleNotFoundError):
            adapter = f"autostage.runtime.adapters.{_PREPARATIONS[method]}.preparation"
            stack.enter_context(importlib.import_module(adapter).preparing())
    return named


def _check_params(function: Any, entrypoint: str, params: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(**params)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise UserError(
            f"spec.params do not fit {entrypoint}: {error}; it takes {takes}", "InvalidEntrypoint"
        ) from None


def _find(entrypoint: str) -> Any:
    module_name, _, path = entrypoint.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(
                f"spec.entrypoint: there is no module {module_name!r}; put {module_name}.py in the "
                "ConfigMap that spec.code names or in the image, or beside the manifest for a local run",
                "InvalidEntrypoint",
            ) from None
        raise as_user_error(error, f"importing {module_name}") from error
    try:
        function = reduce(getattr, path.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        own = [n for n, f in vars(module).items() if inspect.isfunction(f) and f.__module__ == module_name]
        raise UserError(
            f"spec.entrypoint: module {module_name!r} has no function {path!r}; "
            f"it defines {', '.join(own[:10]) or 'none'}",
            "InvalidEntrypoint",
        )
    return function


def _check(training: object, entrypoint: str) -> None:
    if not isinstance(training, Training):
        problem = f"returned {type(training).__name__}; return an autostage.runtime.Training"
    elif isinstance(training.model, torch.nn.Module) or not callable(training.model):
        problem = "must give Training.model as a function that builds the model, as in `lambda: Net()`"
    elif not callable(training.optimizer):
        problem = "must give Training.optimizer as a function, as in `lambda named: torch.optim.AdamW(named)`"
    elif training.scheduler is not None and not callable(training.scheduler):
        problem = "must give Training.scheduler as a function of the optimizer"
    else:
        return
    raise UserError(f"the entrypoint {entrypoint} {problem}", "InvalidEntrypoint")
