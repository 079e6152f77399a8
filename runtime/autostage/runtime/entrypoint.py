"""Imports and calls `spec.entrypoint`."""

import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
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
from autostage.runtime.user_code.references import name_job_package
from autostage.runtime.user_code.seeding import seed_host, seeded_entropy
from autostage.runtime.user_code.stale_models import remember
from autostage.runtime.weights.loading import with_stored_state


def load_training(assignment: Assignment) -> Training:
    """Imports the job's code and calls its entrypoint, seeded the same way in every process.

    It also completes the assignment's `spec.training`; see `resolve_settings`.
    """
    _enter(assignment.code_dirs)
    spec = assignment.spec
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
            return remember(factory())

    training.model = model
    return training


def call_entrypoint(entrypoint: str, params: dict[str, Any]) -> Training:
    """Calls `module:function` with the job's params, and checks the `Training` that it returns."""
    function = _find(entrypoint)
    signature = inspect.signature(function)
    try:
        signature.bind(**params)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise UserError(
            f"spec.params do not fit {entrypoint}: {error}; it takes {takes}", "InvalidEntrypoint"
        ) from None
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


def _enter(code_dirs: Sequence[str]) -> None:
    sys.path[:0] = code_dirs
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    if code_dirs:
        os.chdir(code_dirs[0])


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
