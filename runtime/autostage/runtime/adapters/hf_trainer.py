"""`Training.from_trainer`: the job that a Trainer of transformers or TRL describes."""

import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer_utils import align_special_tokens

from autostage.api.errors import UserError
from autostage.api.resources.job import TrainingSettings
from autostage.runtime.adapters.common.agreement import Stated, agreed
from autostage.runtime.adapters.common.loaders import LoaderParts, with_one_collator
from autostage.runtime.adapters.common.refusal import refused
from autostage.runtime.adapters.common.step_clock import StepClock
from autostage.runtime.adapters.hf import arguments
from autostage.runtime.adapters.hf.accumulation import Accumulation
from autostage.runtime.adapters.hf.callbacks import CallbackObservers, TrainerCallbackPlan
from autostage.runtime.adapters.hf.loss import TrainerLoss
from autostage.runtime.adapters.hf.model_copies import ModelCopies
from autostage.runtime.adapters.hf.neftune import add_embedding_noise
from autostage.runtime.adapters.hf.optimizer import TrainerOptimizer
from autostage.runtime.adapters.hf.predictions import metrics_function
from autostage.runtime.adapters.hf.preparation import loads_pretrained
from autostage.runtime.adapters.hf.trl_parts import replace_fused_heads, with_rows
from autostage.runtime.adapters.hf.unread_weights import unread
from autostage.runtime.cuda import gpus
from autostage.runtime.model.deferred_init import is_deferred
from autostage.runtime.model.modes import keep_modes
from autostage.runtime.model.with_reference import WithReference
from autostage.runtime.training import Training

_KNOWN_CLASSES = {"Trainer", "Seq2SeqTrainer", "_BaseTrainer", "SFTTrainer", "DPOTrainer", "RewardTrainer"}
_CALLED = {
    *("compute_loss", "_compute_loss", "compute_loss_context_manager", "prediction_step", "_prepare_inputs"),
    *("_prepare_input", "_get_num_items_in_batch", "create_optimizer", "create_scheduler"),
    *("get_decay_parameter_names", "get_optimizer_cls_and_kwargs", "get_train_dataloader"),
    *("get_eval_dataloader", "_get_dataloader", "_get_train_sampler", "_get_eval_sampler"),
    *("_remove_unused_columns", "_set_signature_columns_if_needed", "_prepare_dataset"),
    *("_get_collator_with_removed_columns", "predict", "get_test_dataloader", "create_model_card"),
    "push_to_hub",
}
"""The methods that may be overridden: the adapter calls them, or `Trainer.train` does not."""
_REMEDIES = {
    "training_step": "Autostage runs the backward pass, so move the rest into compute_loss",
    "create_optimizer_and_scheduler": "override create_optimizer and create_scheduler instead",
    "log": "call self.log in compute_loss, or use on_log in a callback",
    "evaluate": "use compute_metrics, or on_evaluate in a callback",
    "evaluation_loop": "use compute_metrics, or override prediction_step",
    **dict.fromkeys(("save_model", "_save"), "set on_save on the Training, which gets the model's folder"),
}
_NOTEWORTHY_BYTES = 2**31


def from_trainer(given: Any) -> Training:
    if not isinstance(given, transformers.Trainer):
        raise UserError(
            f"Training.from_trainer takes a transformers.Trainer, not {type(given).__name__}",
            "InvalidEntrypoint",
        )
    _check_methods(given)
    arguments.check_fields(given.args)
    callbacks = TrainerCallbackPlan.of(given.callback_handler.callbacks)
    trainer, args, clock = _own_copy(given), given.args, StepClock()
    if args.run_name:
        os.environ.update(WANDB_NAME=args.run_name, MLFLOW_RUN_NAME=args.run_name)
    loader, held_out = _loaders(trainer)
    eval_dataset, collate_fn = with_one_collator(loader, held_out)
    frozen = [name for name, value in vars(trainer).items() if _is_frozen_model(name, value, trainer.model)]
    skeleton = _with_frozen(trainer.model, {name: getattr(trainer, name) for name in frozen})
    factory, weights = _model_factory(trainer, skeleton)
    accumulation, optimizer = Accumulation(trainer, loader), TrainerOptimizer(trainer, skeleton, clock)
    loss = TrainerLoss(trainer, skeleton, frozen, accumulation, clock)
    loss.with_predictions = bool(held_out and trainer.compute_metrics and not args.prediction_loss_only)
    if args.tf32 is False:
        gpus.disable_tf32()
    elif args.tf32 and torch.accelerator.is_available():
        torch.set_float32_matmul_precision("high")

    steps_per_epoch = partial(loader.steps_per_epoch, args.gradient_accumulation_steps)

    def configure(settings: TrainingSettings) -> TrainingSettings:
        accumulation.configure(settings)
        epoch_steps = steps_per_epoch(settings.global_batch_size)
        arguments.check_against(args, settings, epoch_steps)
        stated = arguments.stated_settings(args, settings, epoch_steps, callbacks.patience)
        if loader.shuffle is not None:
            stated["shuffle"] = Stated("a sequential sampler", loader.shuffle, is_default=loader.shuffle)
        if callbacks.trackers:
            stated["log_to"] = Stated(f"report_to={callbacks.trackers}", callbacks.trackers)
        settings = agreed(settings, stated)
        optimizer.steps = loss.state.max_steps = settings.last_step
        loss.state.steps_in_epoch = epoch_steps or settings.last_step
        if callbacks.observers:
            observers = CallbackObservers(
                trainer, callbacks.observers, settings, loss.state.steps_in_epoch, clock
            )
            observers.follow(training.on_metrics)
            training.on_metrics = observers
        return settings

    training = Training(
        model=factory,
        dataset=loader.dataset,
        optimizer=optimizer.optimizer,
        loss=loss.as_function(),
        collate_fn=collate_fn,
        scheduler=optimizer.scheduler,
        eval_dataset=eval_dataset,
        weights=weights,
        on_save=partial(_save_processor, trainer.processing_class, trainer.data_collator),
        compute_metrics=metrics_function(trainer) if loss.with_predictions else None,
        configure=configure,
        steps_per_epoch=steps_per_epoch,
    )
    trainer.compute_metrics = None  # Its state changes in one process only, and is not the loss's.
    return training


def _check_methods(trainer: Any) -> None:
    kinds = type(trainer).__mro__
    known = [
        k
        for k in kinds
        if k.__name__ in _KNOWN_CLASSES and k.__module__.startswith(("transformers.", "trl."))
    ]
    theirs = {name for kind in known for name in vars(kind) if callable(getattr(kind, name))}
    for owner in (trainer, *(kind for kind in kinds[:-1] if kind not in known)):
        for name in sorted(theirs & vars(owner).keys() - _CALLED):
            if not name.startswith("__"):
                remedy = _REMEDIES.get(name, "Autostage runs the training loop, and would not call it")
                raise refused(f"overriding {type(trainer).__name__}.{name}", remedy)


def _own_copy(given: Any) -> Any:
    """Returns a copy to change, so that the script's trainer stays as it is."""
    trainer = copy.copy(given)
    trainer.args = copy.copy(given.args)
    for name, value in vars(given).items():
        if isinstance(value, MethodType) and value.__self__ is given:
            setattr(trainer, name, MethodType(value.__func__, trainer))
    return trainer


def _loaders(trainer: Any) -> tuple[LoaderParts, LoaderParts | None]:
    if isinstance(trainer.eval_dataset, dict):
        raise refused("a dict as eval_dataset", "pass one data set")
    accelerator, held_out = trainer.accelerator, None
    trainer.accelerator = SimpleNamespace(prepare=lambda loader: loader, num_processes=1, process_index=0)
    try:
        loader = LoaderParts.of(trainer.get_train_dataloader(), "the training DataLoader")
        if trainer.eval_dataset is not None:
            held_out = LoaderParts.of(trainer.get_eval_dataloader(), "the evaluation DataLoader")
    finally:
        trainer.accelerator = accelerator
    loader.drop_short_batch()
    for parts in filter(None, (loader, held_out)):
        parts.collate_fn = with_rows(parts.collate_fn, trainer)
    return loader, held_out


def _is_frozen_model(name: str, value: Any, model: nn.Module) -> bool:
    """Whether an attribute of the trainer is a second model that the loss only reads, such as a teacher."""
    if not isinstance(value, nn.Module) or (value.training and name != "ref_model"):
        return False
    weights = set(map(id, value.parameters()))
    return bool(weights) and weights.isdisjoint(map(id, model.parameters()))


def _with_frozen(model: nn.Module, frozen: dict[str, nn.Module]) -> nn.Module:
    if not frozen:
        return model
    return WithReference(model, nn.ModuleDict(frozen) if len(frozen) > 1 else next(iter(frozen.values())))


def _model_factory(trainer: Any, skeleton: nn.Module) -> tuple[Callable[[], nn.Module], Path | None]:
    """Returns `Training.model` and `Training.weights`."""
    args, tokenizer = trainer.args, trainer.processing_class
    calls_model_init = trainer.model_init is not None and not loads_pretrained(trainer.model_init)
    if not calls_model_init:
        _note_held_weights(skeleton)
        copies = ModelCopies(skeleton)
    elif isinstance(skeleton, WithReference):
        copies = ModelCopies(skeleton.reference, may_leave_unread=False)

    def build() -> nn.Module:
        if calls_model_init:
            if args.data_seed is not None:  # That one has become training.seed.
                transformers.set_seed(args.seed)
            model = trainer.call_model_init()
            if hasattr(model, "config"):
                model.config.use_cache = args.use_cache
            whole = WithReference(model, copies()) if isinstance(skeleton, WithReference) else model
        else:
            whole = copies()
            model = whole.model if isinstance(whole, WithReference) else whole
        is_tokenizer = isinstance(
            tokenizer, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
        )
        if is_tokenizer and hasattr(model, "config"):
            align_special_tokens(model, tokenizer)
        if args.neftune_noise_alpha is not None:
            add_embedding_noise(model, args.neftune_noise_alpha)
        replace_fused_heads(whole)
        whole.train()
        keep_modes(whole)
        return whole

    return build, None if calls_model_init else copies.folder


def _note_held_weights(model: nn.Module) -> None:
    held = sum(weight.nbytes for weight in model.parameters() if not (unread(weight) or is_deferred(weight)))
    if held > _NOTEWORTHY_BYTES:
        print(
            f"Every rank keeps {held / 2**30:.0f} GiB of weights that the script has built or changed in "
            "host memory. To avoid that, build the model in Trainer(model_init=...).",
            file=sys.stderr,
        )


def _save_processor(processor: Any, collator: Any, folder: Path) -> None:
    if (processor := getattr(collator, "tokenizer", None) if processor is None else processor) is not None:
        processor.save_pretrained(folder)
