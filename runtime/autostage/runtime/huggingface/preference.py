"""The entrypoint for direct preference optimization."""

from functools import partial
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from autostage.runtime.huggingface.data.collator import IGNORED, PaddingCollator
from autostage.runtime.huggingface.data.encoding import RowEncoder
from autostage.runtime.huggingface.data.tokenized import tokenize_splits
from autostage.runtime.huggingface.fine_tuning import FineTuning, forward
from autostage.runtime.huggingface.lora import LoraAdapter
from autostage.runtime.huggingface.optimization import RateSchedule, optimizer_factory
from autostage.runtime.huggingface.params import NameOrPath, Number, Whole, invalid, recipe
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.model.with_reference import WithReference
from autostage.runtime.training import Training


@recipe
def dpo(
    model: NameOrPath,
    data: Any,
    eval_data: Any = None,
    beta: Annotated[Number, Field(gt=0)] = 0.1,
    max_length: Whole | None = None,
    chat_template: NameOrPath | None = None,
    lora: dict[str, Any] | None = None,
    optimizer: str = "adamw",
    lr: Number | None = None,
    weight_decay: Number = 0.0,
    momentum: Number = 0.9,
    schedule: str = "constant",
    schedule_kwargs: dict[str, Number] | None = None,
    warmup_steps: Number = 0,
    config: dict[str, Any] | None = None,
    revision: NameOrPath | None = None,
) -> Training:
    """Trains a causal language model to prefer each row's chosen answer; see docs/train/fine-tuning.md."""
    lr = (1e-6 if lora is None else 1e-5) if lr is None else lr
    adapter = None if lora is None else LoraAdapter(lora)
    if adapter and adapter.options.bias != "none":
        raise invalid("lora.bias", " would train the reference model's biases too; set it to none")
    tuning = FineTuning(
        optimizer=optimizer_factory(optimizer, lr, weight_decay, momentum),
        schedule=RateSchedule(schedule, warmup_steps, schedule_kwargs),
        adapter=adapter,
        pretrained=(pretrained := PretrainedFolder(model, config, revision)),
    )
    encoder = RowEncoder(pretrained, pretrained.checked_length("max_length", max_length), chat_template)
    trained, evaluated = tokenize_splits(data, eval_data, encoder, "paired")
    if trained.counts["chats"]:
        pretrained.stop_tokens = encoder.stop_tokens()

    def build() -> nn.Module:
        policy = _without_dropout(tuning.model())
        return policy if adapter else WithReference(policy, tuning.model())

    return tuning.training(
        build,
        dataset=trained,
        eval_dataset=evaluated,
        collate_fn=PaddingCollator(
            selects_logits=pretrained.selects_logits, paired=True, collates_apart=pretrained.ignores_padding
        ),
        loss=partial(_loss, beta=beta),
    )


def _without_dropout(model: nn.Module) -> nn.Module:
    """Turns dropout off, since its noise would pass for a difference from the reference."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        vars(module).update({k: 0.0 for k, v in vars(module).items() if "dropout" in k and type(v) is float})
    return model


def _loss(model: Any, batch: dict[str, torch.Tensor], beta: float) -> dict[str, torch.Tensor]:
    rows = {name: tensor.flatten(0, 1) for name, tensor in batch.items()}
    with torch.no_grad():
        if isinstance(model, WithReference):
            reference = _log_probabilities(model.reference, rows)
        else:
            with model.disable_adapter():
                reference = _log_probabilities(model, rows)
    rewards = beta * (_log_probabilities(model, rows) - reference).view(-1, 2)
    chosen, rejected = rewards[:, 0], rewards[:, 1]
    return {
        "loss": -F.logsigmoid(chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).float().mean(),
        "reward_margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
    }


def _log_probabilities(model: Any, rows: dict[str, torch.Tensor]) -> torch.Tensor:
    """Returns the log-probability of each row's answer."""
    labels, logits = rows["labels"], forward(model, rows).logits
    each = logits.log_softmax(-1, dtype=torch.float32).gather(-1, labels.clamp(min=0).unsqueeze(-1))
    return each.squeeze(-1).masked_fill(labels == IGNORED, 0).sum(-1)
