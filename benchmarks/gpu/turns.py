"""Inside a contender: times a few steps, gives the card's memory back, and waits for the next turn.

A card's speed drifts as it warms up, so the contenders alternate. One hook times them all.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Client
from typing import Any

import torch

_WARM_STEPS, _TIMED_STEPS = 2, 6


def take_turns(optimizer: torch.optim.Optimizer, referee: str) -> torch.optim.Optimizer:
    turns = _turns(optimizer, referee)

    def after_step(*_: Any) -> None:
        next(turns)

    optimizer.register_step_post_hook(after_step)
    return optimizer


def turns_on_metrics(referee: str) -> Callable[..., None]:
    """For a job whose state may be offloaded, which a hook that reaches the state would rule out."""
    turns = _turns(None, referee)
    return lambda step, values: next(turns)


def _turns(optimizer: torch.optim.Optimizer | None, address: str) -> Iterator[None]:
    """Each `yield` lets one step pass."""
    referee = Client(address)
    while True:
        for _ in range(_WARM_STEPS):
            yield
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        for _ in range(_TIMED_STEPS):
            yield
        torch.cuda.synchronize()
        turn = {
            "step_seconds": (time.perf_counter() - began) / _TIMED_STEPS,
            "allocated_bytes": torch.cuda.max_memory_allocated(),
            "reserved_bytes": torch.cuda.max_memory_reserved(),
        }
        with _memory_given_back(optimizer) if optimizer else nullcontext():
            torch.cuda.empty_cache()
            referee.send(turn)
            referee.recv()


@contextmanager
def _memory_given_back(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """So that a card which holds one contender is enough. Matrices come back with fresh values."""
    optimizer.zero_grad()
    weights = [p.detach() for p in optimizer.state if p.ndim > 1]
    moments = [value for state in optimizer.state.values() for value in state.values() if value.ndim > 1]
    weights, moments = (
        [t for t in each if t.untyped_storage().nbytes() == t.nbytes] for each in (weights, moments)
    )
    for tensor in weights + moments:
        tensor.untyped_storage().resize_(0)
    yield
    for tensor in weights + moments:
        tensor.untyped_storage().resize_(tensor.nbytes)
    for weight in weights:
        weight.normal_(std=0.02)
    for moment in moments:
        moment.zero_()
