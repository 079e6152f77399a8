"""Puts plain tensor code in the place of the parts of TRL that no graph can hold."""

import functools
import inspect
import sys
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

_FOR_OTHER_KERNELS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_ATTENTION = {"full_attention", "sliding_attention"}


def replace_fused_heads(model: nn.Module) -> None:
    """TRL scores tokens in a kernel that loops over them. This scores them from the model's own logits."""
    for module in model.modules():
        fused: Any = getattr(vars(module).get("forward"), "__func__", None)
        if fused and fused.__globals__["__name__"].startswith("trl."):
            held = inspect.getclosurevars(fused).nonlocals
            if {"original_forward", "outputs"} <= held.keys() and held.get("temperature") == 1:
                result = fused.__globals__["FusedCausalLMOutput"]
                forward = _scoring_forward(held["original_forward"], held["outputs"], result)
                module.forward = MethodType(functools.wraps(type(module).forward)(forward), module)


def _scoring_forward(original: Any, wanted: tuple[str, ...], result: type) -> Any:
    def forward(_module: nn.Module, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return original(*args, **kwargs)
        labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        kwargs.pop("num_items_in_batch", None)
        outputs = original(*args, **{**kwargs, "use_cache": False})
        # Shifting the labels, and cutting the scores afterwards, saves a copy of the logits.
        kept = slice(None, -1 if targets is None else None)
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if targets is None else targets
        counted, logits = targets != -100, outputs.logits.float()
        log_probs = logits.log_softmax(-1)
        scores = {"log_probs": log_probs.gather(-1, targets.clamp(min=0).unsqueeze(-1)).squeeze(-1)}
        logits, log_probs = logits.detach(), log_probs.detach()
        others = {
            "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
            "log_sum_sq_probs": lambda: (2 * log_probs).logsumexp(-1),
            "mean_logits": lambda: logits.mean(-1),
            "is_top1": lambda: logits.argmax(-1) == targets,
        }
        scores |= {name: compute() for name, compute in others.items() if name in wanted}
        scores = {name: score.masked_fill(~counted, 0)[:, kept] for name, score in scores.items()}
        return result(**scores, label_mask=counted[:, kept], aux_loss=getattr(outputs, "aux_loss", None))

    return forward


def with_rows(collate_fn: Any, trainer: Any) -> Any:
    """Returns a collator whose batches have a row for each sample, and so can be divided.

    Attention finds the documents in a packed row from `position_ids`. Other kinds of layer need TRL's batch.
    """
    collator = getattr(collate_fn, "data_collator", collate_fn)
    if not (type(collator).__module__.startswith("trl.") and hasattr(collator, "padding_free")):
        return collate_fn
    if set(getattr(trainer.model.config.get_text_config(), "layer_types", None) or ()) - _ATTENTION:
        return collate_fn
    collator.padding_free = False
    return _WithoutKernelArguments(collate_fn)


@dataclass
class _WithoutKernelArguments:
    collate_fn: Any

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        return {
            name: part for name, part in self.collate_fn(samples).items() if name not in _FOR_OTHER_KERNELS
        }


def gathered(values: Any, *_: Any, **__: Any) -> Any:
    """`Accelerator.gather` for one device. TRL gathers only what it logs."""
    is_trl = sys._getframe(1).f_globals.get("__name__", "").startswith("trl.")
    return TrlMetric(values.detach()) if is_trl and isinstance(values, torch.Tensor) else values


@dataclass
class TrlMetric:
    """A value on its way to TRL's log. It stays a tensor, since reading it would stop a trace and the GPU."""

    tensor: torch.Tensor

    def sum(self) -> "TrlMetric":
        return TrlMetric(self.tensor.sum())

    def mean(self) -> "TrlMetric":
        return TrlMetric(self.tensor.float().mean()) if self.tensor.ndim else self

    def min(self) -> "TrlMetric":
        return TrlMetric(self.tensor.min())

    def max(self) -> "TrlMetric":
        return TrlMetric(self.tensor.max())

    def item(self) -> "TrlMetric":
        return self

    def __truediv__(self, count: "TrlMetric") -> "TrlMetric":
        return TrlMetric(self.tensor.float() / count.tensor.clamp(min=1))

    def __gt__(self, _: int) -> bool:
        """TRL asks only to avoid a division by zero, which `__truediv__` does."""
        return True

    def __floordiv__(self, _: int) -> int:
        """For TRL's running count of tokens. The runtime logs its own."""
        return 0
