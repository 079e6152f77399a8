"""`Training`, the object that a job's entrypoint returns."""

import importlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The launcher imports this package too, and starts quicker without torch.
    import torch

    from autostage.api.resources.job import TrainingSettings


@dataclass
class Training:
    """A model, its data and its optimizer, written as for one device."""

    model: "Callable[[], torch.nn.Module]"
    """Builds the model. A factory, so that it can be traced without allocating weights."""
    dataset: Any
    """Map-style or iterable."""
    optimizer: "Callable[[list[tuple[str, torch.nn.Parameter]]], torch.optim.Optimizer]"
    """Gets the model's (name, parameter) pairs."""
    loss: "Callable[[Any, Any], torch.Tensor | Mapping[str, Any]] | None" = None
    """(model, batch) -> mean loss, or a mapping with it under "loss" and other values to log.

    Without it the model is called on the batch.
    """
    collate_fn: Callable[[list[Any]], Any] | None = None
    scheduler: "Callable[[torch.optim.Optimizer], torch.optim.lr_scheduler.LRScheduler] | None" = None
    """Stepped after every optimizer step; ReduceLROnPlateau after each evaluation or epoch."""
    eval_dataset: Any = None
    weights: str | os.PathLike[str] | None = None
    """A safetensors file, or a folder of them, to start from."""
    on_save: Callable[[Path], object] | None = None
    """Called with each finished model's folder, to add files such as a tokenizer."""
    on_metrics: Callable[[int, dict[str, float]], object] | None = None
    """(step, values), called once a step in one process. If it returns True, training ends there."""
    compute_metrics: "Callable[[dict[str, torch.Tensor]], Mapping[str, float]] | None" = None
    """For metrics of the whole evaluation set, such as F1. It gets the loss's tensors that have a row for
    each sample, joined in the set's order, and is called in one process."""
    configure: "Callable[[TrainingSettings], TrainingSettings | None] | None" = None
    """Called in every process before the model is built, with `spec.training`, whose `steps` is then known.

    It may return a copy in which settings that no plan depends on are changed.
    """
    steps_per_epoch: Callable[[int], int | None] | None = None
    """(global batch size) -> the steps that count as an epoch. Without it, that is one pass over the data."""

    # The adapters build on the rest of the runtime, so they are imported by name.
    @staticmethod
    def from_trainer(trainer: Any) -> "Training":
        """Returns the job that a transformers or TRL `Trainer` describes."""
        return importlib.import_module("autostage.runtime.adapters.hf_trainer").from_trainer(trainer)

    @staticmethod
    def from_lightning(
        module_factory: Callable[[], Any], data: Any, trainer: Any = None, val_dataloaders: Any = None
    ) -> "Training":
        """Returns the job that a `LightningModule`, its data and its Trainer describe."""
        adapter = importlib.import_module("autostage.runtime.adapters.lightning_module")
        return adapter.from_lightning(module_factory, data, trainer, val_dataloaders)

    def compute_loss(self, model: "torch.nn.Module", batch: Any) -> Any:
        """Returns a batch's loss, without the values beside it."""
        return loss_in(self.compute_result(model, batch))

    def compute_result(self, model: "torch.nn.Module", batch: Any) -> Any:
        """Returns what `loss` gives for a batch, or else what the model does."""
        if self.loss is not None:
            return self.loss(model, batch)
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(*batch) if isinstance(batch, list | tuple) else model(batch)


def loss_in(result: Any) -> Any:
    """Returns the loss in a result of `Training.compute_result`."""
    if isinstance(result, Mapping) and "loss" in result:
        return result["loss"]
    return getattr(result, "loss", result)
