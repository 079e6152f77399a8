"""`Training.from_lightning`: the job that a LightningModule and its data describe."""

import importlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Subset

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.adapters.common.agreement import ScriptBatch, Stated, agreed
from autostage.runtime.adapters.common.loaders import LoaderParts, with_one_collator
from autostage.runtime.adapters.common.opaque import unreachable
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.skeletons import build_skeleton
from autostage.runtime.adapters.common.step_clock import StepClock
from autostage.runtime.adapters.lit.arguments import FitArguments, is_lightnings
from autostage.runtime.adapters.lit.hooks import check_hooks, check_module, overrides
from autostage.runtime.adapters.lit.optimizer import ModuleOptimizer
from autostage.runtime.adapters.lit.preparation import SEED_VARIABLE
from autostage.runtime.adapters.lit.steps import ModuleSteps
from autostage.runtime.adapters.lit.trainer_view import TrainerView
from autostage.runtime.training import Training


def from_lightning(module_factory: Callable[[], Any], data: Any, trainer: Any = None) -> Training:
    if isinstance(module_factory, nn.Module) or not callable(module_factory):
        raise UserError(
            "Training.from_lightning takes a function that builds the module, as in `lambda: LitModel()`",
            "InvalidEntrypoint",
        )
    fit, clock, seed = FitArguments.of(trainer), StepClock(), os.environ.get(SEED_VARIABLE)
    view = TrainerView(
        data if _is_a(data, "LightningDataModule") else None, clock, fit.devices or 1, fit.accumulation
    )
    steps, optimizer = ModuleSteps(view), ModuleOptimizer(clock)
    if view.datamodule is not None:
        check_hooks(data, also=("state_dict", "load_state_dict"))
        data.trainer = weakref.proxy(view)
        data.prepare_data()
        data.setup("fit")
    elif data is not None and not isinstance(data, DataLoader):
        raise refused(f"a {type(data).__name__} as the data", "give a LightningDataModule or one DataLoader")

    def set_up(is_first: bool = False) -> Any:
        if not _is_a(module := module_factory(), "LightningModule"):
            raise UserError(
                f"Training.from_lightning's function returned {type(module).__name__}, not a LightningModule",
                "InvalidEntrypoint",
            )
        if is_first:
            check_module(module)
            module.prepare_data()
        steps.attach(module)
        module.setup("fit")
        module.configure_model()
        steps.attach(module)
        return module

    def build() -> nn.Module:
        module = set_up()
        module.on_fit_start()
        module.on_train_start()
        steps.divert(module)
        module.training = True  # It tells a training pass from a validation.
        return module

    view.guesses = []  # The manifest's sizes may depend on the module's data.
    skeleton = build_skeleton(lambda: set_up(is_first=True))
    has_guessed, view.guesses = bool(view.guesses), None
    loader, held_out = _loaders(data, view, fit, skeleton)
    eval_dataset, collate_fn = with_one_collator(loader, held_out)
    steps.use_skeleton(skeleton)
    source = f"batch_size={loader.batch_size}, accumulate_grad_batches={fit.accumulation}"
    batch = ScriptBatch(loader.batch_size, fit.accumulation, source, fit.devices)
    if fit.devices:
        batch.source += f", {fit.devices} devices"

    def configure(settings: TrainingSettings) -> TrainingSettings:
        nonlocal skeleton
        batch.count_groups(settings)
        batch.require_groups(settings)
        fit.check_against(settings, loader.length)
        callbacks = skeleton.configure_callbacks()
        callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
        stated = fit.stated_settings(settings, loader.length, held_out is not None, callbacks)
        if loader.shuffle is not None:
            stated["shuffle"] = Stated(f"a DataLoader with shuffle={loader.shuffle}", loader.shuffle)
        if seed is not None:
            stated["seed"] = Stated(f"seed_everything({seed})", int(seed))
        settings = agreed(settings, stated)
        view.configure(settings, loader.length)
        if has_guessed:
            steps.use_skeleton(skeleton := build_skeleton(set_up))
        optimizer.configure(skeleton, settings, loader.length, fit.accumulation)
        steps.monitor = optimizer.monitor
        return settings

    return Training(
        model=build,
        dataset=loader.dataset,
        optimizer=optimizer.optimizer,
        loss=unreachable(steps),
        collate_fn=collate_fn,
        scheduler=optimizer.scheduler,
        eval_dataset=eval_dataset,
        on_save=lambda folder: _save_hyperparameters(skeleton, folder),
        compute_metrics=steps.compute_metrics if held_out and steps.needs_whole_set else None,
        configure=configure,
    )


def _is_a(value: Any, name: str) -> bool:
    """`isinstance`, for either of Lightning's two packages."""
    return any(kind.__name__ == name and is_lightnings(kind) for kind in type(value).__mro__)


def _loaders(
    data: Any, view: TrainerView, fit: FitArguments, skeleton: Any
) -> tuple[LoaderParts, LoaderParts | None]:
    def own_loader(hook: str) -> Any:
        owner = next((each for each in (view.datamodule, skeleton) if overrides(each, hook)), None)
        loader = None if owner is None else getattr(owner, hook)()
        return loader[0] if isinstance(loader, list | tuple) and len(loader) == 1 else loader

    view.train_dataloader = data if isinstance(data, DataLoader) else own_loader("train_dataloader")
    loader = LoaderParts.of(view.train_dataloader, "train_dataloader")
    loader.drop_short_batch()
    if not overrides(skeleton, "validation_step") or (validation := own_loader("val_dataloader")) is None:
        return loader, None
    held_out = LoaderParts.of(validation, "val_dataloader")
    if (kept := fit.validation_samples(held_out.length, held_out.batch_size)) == 0:
        return loader, None
    if kept is not None:
        if held_out.shuffle is None or not held_out.length:
            raise refused("limit_val_batches for a stream or a sampler", "give a smaller data set")
        held_out.dataset = Subset(held_out.dataset, range(min(kept, held_out.length)))
    return loader, held_out


def _save_hyperparameters(module: Any, folder: Path) -> None:
    if module.hparams_initial:
        base = next(kind for kind in type(module).__mro__ if is_lightnings(kind))
        saving = importlib.import_module(f"{base.__module__.rpartition('.')[0]}.saving")
        saving.save_hparams_to_yaml(folder / "hparams.yaml", module.hparams_initial)
