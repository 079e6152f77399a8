"""The entrypoint that trains on plain text."""

from typing import Any, Literal

import torch

from autostage.runtime.checkpoint.models.layout import FixedFiles
from autostage.runtime.huggingface.data.text_windows import text_windows
from autostage.runtime.huggingface.optimization import optimizer_factory
from autostage.runtime.huggingface.params import NameOrPath, Number, Whole, recipe
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.training import Training


@recipe
def causal_lm(
    model: NameOrPath,
    text: NameOrPath,
    sequence_length: Whole = 128,
    eval_text: NameOrPath | Literal[""] | None = None,
    optimizer: str = "adamw",
    lr: Number = 5e-5,
    weight_decay: Number = 0.0,
    momentum: Number = 0.9,
    warmup_steps: Number = 0,
    config: dict[str, Any] | None = None,
    revision: NameOrPath | None = None,
) -> Training:
    """Fine-tunes a causal language model on a text file; see docs/train/fine-tuning.md."""
    build_optimizer = optimizer_factory(optimizer, lr, weight_decay, momentum)
    pretrained = PretrainedFolder(model, config, revision)
    length = pretrained.checked_length("sequence_length", sequence_length)
    training = Training(
        model=pretrained.build_trained,
        dataset=text_windows("text", text, pretrained, length),
        eval_dataset=text_windows("eval_text", eval_text, pretrained, length) if eval_text else None,
        optimizer=build_optimizer,
        loss=lambda network, batch: network(**batch, use_cache=False).loss,
        weights=pretrained.path,
        on_save=FixedFiles(pretrained.save_beside),
        configure=pretrained.configure,
    )
    if warmup_steps:
        training.scheduler = lambda built: torch.optim.lr_scheduler.LambdaLR(
            built, lambda step: min(1.0, (step + 1) / warmup_steps)
        )
    return training
