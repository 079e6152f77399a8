"""Holds a Trainer's way of adding up a step's forward passes against the manifest's.

With `num_items_in_batch`, a Trainer weights every label of the step alike, as a job does by default. Without
it, it averages the passes, as `training.microBatchSize` does.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import Trainer

from autostage.api.resources.job import TrainingSettings
from autostage.runtime.adapters.common.agreement import ScriptBatch, disagreement
from autostage.runtime.adapters.common.loaders import LoaderParts
from autostage.runtime.adapters.common.skeletons import keeping_random_state
from autostage.runtime.adapters.hf.arguments import refuse_field
from autostage.runtime.data.samples import INSPECTED_SAMPLES

_COUPLED_PREFERENCES = {"aot", "aot_unpaired", "sft"}


class Accumulation:
    """Only a pass shows whether the loss uses `num_items_in_batch`, so the first one completes the check."""

    def __init__(self, trainer: Any, loader: LoaderParts) -> None:
        self._trainer, self._loader, steps = trainer, loader, trainer.args.gradient_accumulation_steps
        source = f"per_device_train_batch_size={loader.batch_size}, gradient_accumulation_steps={steps}"
        is_whole = trainer.args.accelerator_config.split_batches
        self._batch = ScriptBatch(loader.batch_size, steps, source, devices=1 if is_whole else None)
        self._unchecked: TrainingSettings | None = None
        self._has_equal_counts = False
        self.factor = 1
        """A Trainer sums the passes of a loss that is offered `num_items_in_batch` and ignores it."""

    def configure(self, settings: TrainingSettings) -> None:
        trainer, groups = self._trainer, self._batch.count_groups(settings)
        if groups == 1:
            return
        if groups > self._batch.accumulation and not trainer.args.average_tokens_across_devices:
            raise refuse_field(trainer.args, "average_tokens_across_devices", "leave it at True")
        self._unchecked = settings
        self._has_equal_counts = bool(settings.micro_batch_size) and self._counts_are_equal()

    @contextmanager
    def checking(self, inputs: Any, items: torch.Tensor | None) -> Iterator[None]:
        """Enter it around the trainer's `compute_loss`."""
        settings, labels = self._unchecked, inputs.get("labels")
        with _Uses(items) if settings and items is not None else nullcontext() as uses:
            yield
        if settings:
            self._check(settings, labels, items is not None, bool(uses and uses.found))
            self._unchecked = None

    def _check(self, settings: TrainingSettings, labels: Any, is_offered: bool, is_used: bool) -> None:
        trainer, batch = self._trainer, self._batch
        config = getattr(trainer.model, "config", None)
        balances = getattr(trainer, "aux_loss_enabled", getattr(config, "output_router_logits", False))
        if not is_used:
            is_summed = getattr(trainer, "loss_is_scaled_for_ga", None)
            if is_summed is None:
                is_summed = is_offered or trainer.compute_loss_func is not None
            self.factor = batch.accumulation if is_summed else 1
            if balances or not self._is_mean_over_samples(labels):
                batch.require_groups(settings)
        elif settings.micro_batch_size and not self._has_equal_counts:
            raise disagreement(
                f"a loss that weights every label of a step alike ({batch.source})",
                "training.microBatchSize, which weights every group alike",
                "remove microBatchSize; to limit memory, pin parallelism.microbatches instead",
            )
        elif balances and not settings.micro_batch_size:
            raise disagreement(
                f"a loss that balances its experts within each {batch.size} samples ({batch.source})",
                f"takes it over all {settings.global_batch_size}",
                "give the script that one batch size, without accumulation; the plan divides it",
            )

    def _is_mean_over_samples(self, labels: Any) -> bool:
        """Whether the loss is known to be the same however its samples are grouped."""
        trainer, loss = self._trainer, self._trainer.compute_loss
        if trainer.compute_loss_func or any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) for module in trainer.model.modules()
        ):
            return False
        if getattr(loss, "__func__", None) is Trainer.compute_loss:
            model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
            is_theirs = type(model).__module__.startswith("transformers.")
            return is_theirs and type(model).__name__.endswith("Classification") and labels.ndim == 1
        methods = [loss, getattr(trainer, "_compute_loss", loss)]
        is_pairwise = all(m.__module__.endswith((".dpo_trainer", ".reward_trainer")) for m in methods)
        return is_pairwise and _COUPLED_PREFERENCES.isdisjoint(getattr(trainer, "loss_types", ()))

    def _counts_are_equal(self) -> bool:
        """Whether all samples have as many labels, so that both ways of weighting agree."""
        dataset, collate_fn = self._loader.dataset, self._loader.collate_fn
        if self._loader.shuffle is None or collate_fn is None:
            return False
        length = len(dataset)
        with keeping_random_state():
            indices = islice(range(0, length, max(length // INSPECTED_SAMPLES, 1)), INSPECTED_SAMPLES)
            labels = [collate_fn([dataset[index]]).get("labels") for index in indices]
        return len({None if each is None else int((each != -100).sum()) for each in labels}) == 1


class _Uses(TorchFunctionMode):
    """Notices a call that reads a tensor's value."""

    def __init__(self, tensor: torch.Tensor | None) -> None:
        super().__init__()
        self._tensor, self.found = tensor, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= func.__name__ != "__get__" and any(value is self._tensor for value in args)
        return func(*args, **(kwargs or {}))
