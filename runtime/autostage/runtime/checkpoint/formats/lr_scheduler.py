"""Converts a learning-rate scheduler's state to and from plain values."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from autostage.runtime.user_code import plain_values

NESTED = "<scheduler>"
"""The one key of a dict that stands for a scheduler inside another, as warm-up wrappers have."""


def plain_scheduler_state(state: Any) -> Any:
    """Returns the state without functions, loggers and the like, which the entrypoint makes again."""
    if isinstance(state, LRScheduler):
        return {NESTED: plain_scheduler_state(state.state_dict())}
    if type(state) is dict:
        plain = {key: plain_scheduler_state(value) for key, value in state.items()}
        return {key: value for key, value in plain.items() if _is_plain(value)}
    return [plain_scheduler_state(item) for item in state] if type(state) is list else state


def load_scheduler_state(scheduler: LRScheduler, state: dict[str, Any]) -> None:
    scheduler.load_state_dict(
        {key: _with_schedulers(getattr(scheduler, key, None), value) for key, value in state.items()}
    )


def _with_schedulers(live: Any, stored: Any) -> Any:
    """Returns the value to load. An inner scheduler is loaded in place, to keep its link to the optimizer."""
    if type(stored) is dict and NESTED in stored:
        load_scheduler_state(live, stored[NESTED])
        return live
    if type(stored) is list and type(live) is list and len(live) == len(stored):
        return list(map(_with_schedulers, live, stored))
    return stored


def _is_plain(value: Any) -> bool:
    if isinstance(value, torch.optim.Optimizer):
        return False
    try:
        plain_values.dumps(value)
    except plain_values.NotPlain:
        return False
    return True
