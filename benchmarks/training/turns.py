"""Lets many training runs stay alive and take turns on the cores, a few steps at a time.

A machine's speed drifts within seconds, so whole runs one after the other compare badly. Every
contender is timed by the same hook on its optimizer.
"""

import faulthandler
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from typing import Any

import torch
import torch.distributed as dist

RANKS = 2
STEPS_PER_TURN = 2
_PATIENCE_SECONDS = 90


def take_turns(
    optimizer: torch.optim.Optimizer, address: str, updates_per_step: int = 1
) -> torch.optim.Optimizer:
    """In a rank: after every turn's last update, reports its time and waits to be told to go on."""
    if not dist.is_initialized():  # the tracer
        return optimizer
    referee, updates, began = None, 0, time.perf_counter()

    def after_update(*_: Any) -> None:
        nonlocal referee, updates, began
        if referee is None:  # Not sooner: Autostage also builds optimizers that it only inspects.
            referee = Client(address)
            referee.send(dist.get_world_size())
        updates += 1
        if updates % (STEPS_PER_TURN * updates_per_step) == 0:
            referee.send((time.perf_counter() - began) / STEPS_PER_TURN)
            referee.recv()
            began = time.perf_counter()

    optimizer.register_step_post_hook(after_update)
    return optimizer


class Contender:
    """A training run that takes its steps only when it is given a turn."""

    def __init__(
        self,
        address: str,
        start: Callable[[], Callable[[], None]],
        independent: bool = False,
        patience_seconds: float = _PATIENCE_SECONDS,
    ) -> None:
        """`start` launches the ranks, and returns what ends them."""
        self._independent, self._patience_seconds = independent, patience_seconds
        with Listener(address, backlog=RANKS) as listener:
            self._end = start()
            # A rank that fails to start would leave accept() waiting for good.
            faulthandler.dump_traceback_later(patience_seconds, exit=True)
            self._ranks = [listener.accept()]
            for _ in range(self._ranks[0].recv() - 1):
                self._ranks.append(listener.accept())
                self._ranks[-1].recv()
            faulthandler.cancel_dump_traceback_later()
        self._seconds()  # the turn that began at start-up

    def end(self) -> None:
        for rank in self._ranks:
            rank.close()
        self._end()

    def turn(self) -> float:
        """Lets the run take a turn, and returns its seconds for one global batch."""
        for rank in self._ranks:
            rank.send(None)
        return self._seconds()

    def _seconds(self) -> float:
        if not all(rank.poll(self._patience_seconds) for rank in self._ranks):
            raise TimeoutError("a rank did not finish its turn")
        seconds = [rank.recv() for rank in self._ranks]
        return 1 / sum(1 / own for own in seconds) if self._independent else max(seconds)
