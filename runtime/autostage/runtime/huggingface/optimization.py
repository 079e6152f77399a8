"""The optimizers and learning-rate schedules that a manifest can name."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from autostage.runtime.huggingface.params import invalid
from autostage.runtime.user_code.frames import summary

_SCHEDULES = (
    *("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts"),
    *("polynomial", "inverse_sqrt", "warmup_stable_decay"),
)


def optimizer_factory(
    name: str, lr: float, weight_decay: float, momentum: float
) -> Callable[[Iterable[Any]], Optimizer]:
    optimizers: dict[str, Callable[[Iterable[Any]], Optimizer]] = {
        "adamw": lambda weights: torch.optim.AdamW(weights, lr=lr, weight_decay=weight_decay),
        "sgd": lambda weights: torch.optim.SGD(weights, lr=lr, momentum=momentum, weight_decay=weight_decay),
    }
    if name not in optimizers:
        raise invalid("optimizer", f" is {name!r}; use adamw or sgd")
    return optimizers[name]


def decay_groups(named: list[tuple[str, torch.nn.Parameter]]) -> list[dict[str, Any]]:
    """Groups the trained weights so that biases and norms do not decay, as in transformers' `Trainer`."""
    trained = [(name, weight) for name, weight in named if weight.requires_grad]
    exempt = {name for name, weight in trained if weight.ndim < 2 or name.endswith("bias")}
    groups: list[dict[str, Any]] = [
        {"params": [pair for pair in trained if pair[0] not in exempt]},
        {"params": [pair for pair in trained if pair[0] in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


class RateSchedule:
    """One of transformers' learning-rate schedules. A `warmup_steps` below 1 is a share of all steps."""

    def __init__(self, name: str, warmup_steps: float, options: dict[str, float] | None) -> None:
        if name not in _SCHEDULES:
            raise invalid("schedule", f" is {name!r}; use one of {', '.join(_SCHEDULES)}")
        if options and name.startswith(("constant", "linear")):
            raise invalid("schedule_kwargs", f" is set, and the {name} schedule takes none")
        if warmup_steps >= 1 and not float(warmup_steps).is_integer():
            raise invalid("warmup_steps", f" is {warmup_steps}; give whole steps, or a share below 1")
        self._name = "constant_with_warmup" if name == "constant" else name
        self._warmup_steps, self._options = warmup_steps, options or {}

    def build(self, optimizer: Optimizer, steps: int) -> LRScheduler:
        import transformers

        warmup = self._warmup_steps if self._warmup_steps >= 1 else math.ceil(steps * self._warmup_steps)
        try:
            return transformers.get_scheduler(self._name, optimizer, int(warmup), steps, self._options)
        except (TypeError, ValueError) as error:
            raise invalid("schedule_kwargs", f" do not fit {self._name}: {summary(error)}") from None
