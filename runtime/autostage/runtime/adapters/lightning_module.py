"""`Training.from_lightning`: the job that a LightningModule and its data describe."""

import importlib
import os
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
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
from autostage.runtime.adapters.lit.data_lock import data_lock
from autostage.runtime.adapters.lit.hooks import check_hooks, check_module, overrides
from autostage.runtime.adapters.lit.optimizer import ModuleOptimizer
from autostage.runtime.adapters.lit.preparation import SEED_VARIABLE
from autostage.runtime.adapters.lit.steps import ModuleSteps
from autostage.runtime.adapters.lit.trainer_view import TrainerView
from autostage.runtime.training import Training


def from_lightning(
    module_factory: Callable[[], Any], data: Any, trainer: Any, val_dataloaders: Any
) -> Training:
    if isinstance(module_factory, nn.Module) or not callable(module_factory):
        raise UserError(
            "Training.from_lightning takes a function that builds the module, as in `lambda: LitModel()`",
            "InvalidEntrypoint",
        )
    fit, clock, seed = FitArguments.of(trainer), StepClock(), os.environ.get(SEED_VARIABLE)
    os.environ.update(fit.tracker_variables)
    view = TrainerView(
        data if _is_a(data, "LightningDataModule") else None, clock, fit.devices or 1, fit.accumulation
    )
    steps, optimizer = ModuleSteps(view, clock), ModuleOptimizer(clock)
    if view.datamodule is not None:
        check_hooks(data, also=("state_dict", "load_state_dict"))
        data.trainer = weakref.proxy(view)
        with data_lock(writes=True):
            data.prepare_data()
        with data_lock(writes=False):
            data.setup("fit")
    elif data is not None and not isinstance(data, DataLoader):
        raise refused(
            f"a {type(data).__name__} as the data",
            "give a LightningDataModule, or one DataLoader and another as val_dataloaders",
        )

    def set_up(is_first: bool = False) -> Any:
        if not _is_a(module := module_factory(), "LightningModule"):
            raise UserError(
                f"Training.from_lightning's function returned {type(module).__name__}, not a LightningModule",
                "InvalidEntrypoint",
            )
        if is_first:
            check_module(module)
            with data_lock(writes=True):
                module.prepare_data()
        steps.attach(module)
        with data_lock(writes=False) if is_first else nullcontext():
            module.setup("fit")
        module.configure_model()
        steps.attach(module)
        return module

    def build() -> nn.Module:
        module = set_up()
        module.on_fit_start()
        module.on_train_start()
        steps.take_over(module)
        return module

    view.guesses = []  # The manifest's sizes may depend on the module's data.
    skeleton = build_skeleton(lambda: set_up(is_first=True))
    has_guessed, view.guesses = bool(view.guesses), None
    loader, held_out = _loaders(data, val_dataloaders, view, fit, skeleton)
    eval_dataset, collate_fn = with_one_collator(loader, held_out)
    steps.use_skeleton(skeleton)
    if held_out and held_out.length and held_out.length % held_out.batch_size == 0:
        steps.even_batch_size = held_out.batch_size
    source = f"batch_size={loader.batch_size}, accumulate_grad_batches={fit.accumulation}"
    batch = ScriptBatch(loader.batch_size, fit.accumulation, source, fit.devices)
    if fit.devices:
        batch.source += f", {fit.devices} devices"

    steps_per_epoch = partial(loader.steps_per_epoch, fit.accumulation)

    def configure(settings: TrainingSettings) -> TrainingSettings:
        nonlocal skeleton
        batch.count_groups(settings)
        batch.require_groups(settings)
        epoch_steps = steps_per_epoch(settings.global_batch_size)
        fit.check_against(settings, epoch_steps)
        callbacks = skeleton.configure_callbacks()
        callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
        stated = fit.stated_settings(settings, epoch_steps, held_out is not None, callbacks)
        if loader.shuffle is not None:
            stated["shuffle"] = Stated(f"a DataLoader with shuffle={loader.shuffle}", loader.shuffle)
        if seed is not None:
            stated["seed"] = Stated(f"seed_everything({seed})", int(seed))
        settings = agreed(settings, stated)
        fit.check_minimum(settings, epoch_steps)
        view.configure(settings, epoch_steps)
        if has_guessed:
            steps.use_skeleton(skeleton := build_skeleton(set_up))
        optimizer.configure(skeleton, epoch_steps, fit.accumulation)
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
        steps_per_epoch=steps_per_epoch,
    )


def _is_a(value: Any, name: str) -> bool:
    """`isinstance`, for either of Lightning's two packages."""
    return any(kind.__name__ == name and is_lightnings(kind) for kind in type(value).__mro__)


def _loaders(
    data: Any, validation: Any, view: TrainerView, fit: FitArguments, skeleton: Any
) -> tuple[LoaderParts, LoaderParts | None]:
    def own_loader(hook: str) -> Any:
        owner = next((each for each in (view.datamodule, skeleton) if overrides(each, hook)), None)
        return None if owner is None else _only(getattr(owner, hook)())

    view.train_dataloader = data if isinstance(data, DataLoader) else own_loader("train_dataloader")
    loader = LoaderParts.of(view.train_dataloader, "train_dataloader")
    loader.drop_short_batch()
    if not overrides(skeleton, "validation_step"):
        if validation is not None:
            raise refused("val_dataloaders for a module without a validation_step", "add one")
        return loader, None
    if (validation := own_loader("val_dataloader") if validation is None else _only(validation)) is None:
        return loader, None
    held_out = LoaderParts.of(validation, "val_dataloader")
    if (kept := fit.validation_samples(held_out.length, held_out.batch_size)) == 0:
        return loader, None
    if kept is not None:
        if held_out.shuffle is None or not held_out.length:
            raise refused("limit_val_batches for a stream or a sampler", "give a smaller data set")
        held_out.dataset = Subset(held_out.dataset, range(min(kept, held_out.length)))
    return loader, held_out


def _only(loaders: Any) -> Any:
    return loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders


def _save_hyperparameters(module: Any, folder: Path) -> None:
    if module.hparams_initial:
        base = next(kind for kind in type(module).__mro__ if is_lightnings(kind))
        saving = importlib.import_module(f"{base.__module__.rpartition('.')[0]}.saving")
        saving.save_hparams_to_yaml(folder / "hparams.yaml", module.hparams_initial)
