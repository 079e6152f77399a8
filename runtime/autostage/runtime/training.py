"""`Training`, the object that a job's entrypoint returns."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The launcher imports this package too, and starts quicker without torch.
    import torch


@dataclass
class Training:
    """A model, its data and its optimizer, written as for one device."""

    model: "Callable[[], torch.nn.Module]"
    """Builds the model. A factory, so that it can be traced without allocating weights."""
    dataset: Any
    """Map-style or iterable."""
    optimizer: "Callable[[list[tuple[str, torch.nn.Parameter]]], torch.optim.Optimizer]"
    """Gets the model's (name, parameter) pairs."""
    loss: "Callable[[Any, Any], torch.Tensor] | None" = None
    """(model, batch) -> mean loss. Without it the model is called on the batch."""
    collate_fn: Callable[[list[Any]], Any] | None = None
    scheduler: "Callable[[torch.optim.Optimizer], torch.optim.lr_scheduler.LRScheduler] | None" = None
    """Stepped after every optimizer step; ReduceLROnPlateau after each evaluation or epoch."""
    eval_dataset: Any = None
    weights: str | os.PathLike[str] | None = None
    """A safetensors file, or a folder of them, to start from."""
    on_save: Callable[[Path], object] | None = None
    """Called once with the finished model's folder, to add files such as a tokenizer."""

    def compute_loss(self, model: "torch.nn.Module", batch: Any) -> Any:
        """Returns a batch's loss, from `loss` or else from calling the model on the batch."""
        if self.loss is not None:
            result = self.loss(model, batch)
        elif isinstance(batch, Mapping):
            result = model(**batch)
        elif isinstance(batch, list | tuple):
            result = model(*batch)
        else:
            result = model(batch)
        if isinstance(result, Mapping) and "loss" in result:
            return result["loss"]
        return getattr(result, "loss", result)
