"""The entrypoint for supervised fine-tuning."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from autostage.runtime.huggingface.data.collator import IGNORED, PaddingCollator
from autostage.runtime.huggingface.data.encoding import RowEncoder
from autostage.runtime.huggingface.data.tokenized import Form, tokenize_splits
from autostage.runtime.huggingface.fine_tuning import FineTuning, forward
from autostage.runtime.huggingface.isolation import require_isolation
from autostage.runtime.huggingface.lora import LoraAdapter
from autostage.runtime.huggingface.optimization import RateSchedule, optimizer_factory
from autostage.runtime.huggingface.params import NameOrPath, Number, Whole, recipe
from autostage.runtime.huggingface.pretrained import PretrainedFolder
from autostage.runtime.training import Training

_DENSE_LABELS = 0.9
"""Above this share of labelled tokens, picking their positions saves less than it costs."""


@recipe
def sft(
    model: NameOrPath,
    data: Any,
    eval_data: Any = None,
    max_length: Whole | None = None,
    packing: bool = False,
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
    """Fine-tunes a causal language model on the answers in rows of data; see docs/train/fine-tuning.md."""
    lr = (5e-5 if lora is None else 2e-4) if lr is None else lr
    tuning = FineTuning(
        optimizer=optimizer_factory(optimizer, lr, weight_decay, momentum),
        schedule=RateSchedule(schedule, warmup_steps, schedule_kwargs),
        adapter=None if lora is None else LoraAdapter(lora),
        pretrained=(pretrained := PretrainedFolder(model, config, revision)),
    )
    encoder = RowEncoder(pretrained, pretrained.checked_length("max_length", max_length), chat_template)
    if packing:
        require_isolation(pretrained.config)
    form: Form = "packed" if packing else "single"
    trained, evaluated = tokenize_splits(data, eval_data, encoder, form)
    if trained.counts["chats"]:
        pretrained.stop_tokens = encoder.stop_tokens()
    has_sparse_labels = trained.counts["labels"] < _DENSE_LABELS * trained.counts["tokens"]
    collator = PaddingCollator(
        pretrained.selects_logits and has_sparse_labels,
        packed=packing,
        collates_apart=pretrained.ignores_padding,
    )
    routing = pretrained.text_config
    balance = routing.router_aux_loss_coef if getattr(routing, "output_router_logits", False) else 0
    return tuning.training(
        tuning.model,
        dataset=trained,
        eval_dataset=evaluated,
        collate_fn=collator,
        loss=partial(_loss, balance=balance),
    )


def _loss(model: Any, batch: dict[str, torch.Tensor], balance: float) -> dict[str, torch.Tensor]:
    """`balance` weighs the load-balancing loss of a mixture of experts."""
    # That loss needs the mask to leave padding out, but a mask would hide the borders in a packed row.
    masked = balance and "position_ids" not in batch
    output = forward(model, batch, **({"attention_mask": batch["attention_mask"]} if masked else {}))
    logits, labels = output.logits.flatten(0, 1), batch["labels"].flatten()
    count = (labels != IGNORED).sum()
    loss = F.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum") / count
    hits = (logits.detach().argmax(-1) == labels).float().sum()
    return {
        "loss": loss + balance * output.aux_loss if balance else loss,
        "token_accuracy": hits / count,
    }
