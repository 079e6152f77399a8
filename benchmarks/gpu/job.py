"""The model, data, loss and optimizer that both contenders train."""

from typing import Any

import torch
import transformers

from autostage.runtime import Training
from benchmarks.gpu.cases import Case
from benchmarks.gpu.turns import take_turns, turns_on_metrics


def job(case: list[Any], batch: int, referee: str, stays: bool = False) -> Training:
    """`case` is a `Case`, as it comes out of a job's params. One that `stays` frees no weights."""
    architecture, settings, length, *_ = Case(*case)
    kind = getattr(transformers, architecture)
    config, samples = kind.config_class(**settings), 4 * batch
    if kind.main_input_name == "input_ids":
        inputs = labels = torch.randint(config.vocab_size, (samples, length))
    else:
        inputs = torch.randint(256, (samples, 3, length, length), dtype=torch.uint8)
        labels = torch.randint(config.num_labels, (samples,))

    def loss(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = batch
        return model(inputs / 255 if inputs.dtype == torch.uint8 else inputs, labels=labels).loss

    def optimizer(named: Any, **options: Any) -> torch.optim.Optimizer:
        built = torch.optim.AdamW(named, 1e-5, **options)
        return built if stays else take_turns(built, referee)

    return Training(
        model=lambda: kind(config),
        dataset=torch.utils.data.TensorDataset(inputs, labels),
        optimizer=optimizer,
        loss=loss,
        on_metrics=turns_on_metrics(referee) if stays else None,
    )
