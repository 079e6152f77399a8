"""A scheduler's state as plain values."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from autostage.runtime.user_code import plain_values

NESTED = "<scheduler>"
"""The one key of a dict that stands for a scheduler inside another, as warm-up wrappers have."""


def plain_schedule(state: Any) -> Any:
    """Leaves out functions, loggers and the like. The entrypoint makes them again, and loading keeps them."""
    if isinstance(state, LRScheduler):
        return {NESTED: plain_schedule(state.state_dict())}
    if type(state) is dict:
        plain = {key: plain_schedule(value) for key, value in state.items()}
        return {key: value for key, value in plain.items() if _is_plain(value)}
    return [plain_schedule(item) for item in state] if type(state) is list else state


def load_schedule(scheduler: LRScheduler, state: dict[str, Any]) -> None:
    scheduler.load_state_dict(
        {key: _with_schedulers(getattr(scheduler, key, None), value) for key, value in state.items()}
    )


def _with_schedulers(live: Any, stored: Any) -> Any:
    """An inner scheduler is loaded in place, so that it still steers the real optimizer."""
    if type(stored) is dict and NESTED in stored:
        load_schedule(live, stored[NESTED])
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
