"""A whole training of the policy, in a folder from which it can be resumed."""

import csv
import io
import pickle
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch

from autostage.api.errors import UserError
from autostage.api.graph import Graph
from autostage.placement.learned.policy import SHIPPED, VERSION, Variant
from autostage.placement.learned.search import coarse
from autostage.placement.learned.training.generated import generated_graph
from autostage.placement.learned.training.network import Network
from autostage.placement.learned.training.ppo import Exercise, improve
from autostage.placement.learned.training.tasks import random_task

_EXERCISES, _HELD_OUT, _IN_A_ROUND = 1000, 40, 8
_TRACED_SHARE = 0.15
_LEARNING_RATE, _ENTROPY_BONUS = 3e-3, 0.02
_POINTS = 20
"""On the learning curve. The course is saved at each."""


@dataclass(frozen=True)
class Settings:
    seed: int
    rounds: int
    variant: Variant


class Point(NamedTuple):
    """Simulated steps over that of a perfect balance: geometric means over tasks that are not trained on."""

    round: int
    median: float
    best: float


class Course:
    def __init__(self, settings: Settings, folder: Path) -> None:
        torch.set_num_threads(1)  # Sums then come out the same on any number of cores.
        torch.manual_seed(settings.seed)
        self._settings, self._folder, self._state = settings, folder, folder / "course.pt"
        self._network = Network(settings.variant)
        self._optimizer = torch.optim.Adam(self._network.parameters(), betas=(0.9, 0.99))
        self.curve: list[Point] = []
        if self._state.exists():
            self._resume()

    @property
    def rounds_done(self) -> int:
        return self.curve[-1].round if self.curve else 0

    def run(self, traced: Sequence[Graph]) -> Iterator[int]:
        """Yields the number of each round as it ends."""
        seed, rounds = self._settings.seed, self._settings.rounds

        @cache
        def exercise(number: int) -> Exercise:
            rng = random.Random(f"{seed} {number}")
            is_traced = traced and rng.random() < _TRACED_SHARE
            return _exercise(rng.choice(traced) if is_traced else generated_graph(rng), rng)

        if not self.curve:
            self._record(0)
        for number in range(self.rounds_done + 1, rounds + 1):
            rng, policy = np.random.default_rng([seed, number]), self._network.policy()
            round_ = [
                exercise(one).sample(policy, rng) for one in rng.choice(_EXERCISES, _IN_A_ROUND).tolist()
            ]
            self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(2 * (1 - number / rounds) + 0.03, 1)
            improve(self._network, self._optimizer, round_, _ENTROPY_BONUS)
            if number % max(rounds // _POINTS, 10) == 0 or number == rounds:
                self._record(number)
            yield number

    @cached_property
    def _held_out(self) -> list[Exercise]:
        rng = random.Random("held out")
        return [
            _exercise(generated_graph(rng), rng) for _ in range(min(_HELD_OUT, 2 + self._settings.rounds))
        ]

    def _record(self, number: int) -> None:
        policy, rng = self._network.policy(), np.random.default_rng(0)
        slowdowns = [one.sample(policy, rng).slowdowns for one in self._held_out]
        figures = (round(geometric_mean(map(pick, slowdowns)), 4) for pick in (np.median, np.min))
        self.curve.append(Point(number, *figures))
        table, state = io.StringIO(), io.BytesIO()
        csv.writer(table, lineterminator="\n").writerows([Point._fields, *self.curve])
        learnt = {"network": self._network.state_dict(), "optimizer": self._optimizer.state_dict()}
        torch.save({**learnt, "course": self._identity, "curve": list(map(tuple, self.curve))}, state)
        _write(self._folder / SHIPPED.name, policy.to_bytes())
        _write(self._folder / "curve.csv", table.getvalue().encode())
        _write(self._state, state.getvalue())

    @property
    def _identity(self) -> str:
        settings = " ".join(f"--{name} {value}" for name, value in asdict(self._settings).items())
        return f"{settings}, in format {VERSION}"

    def _resume(self) -> None:
        try:
            state = torch.load(self._state, weights_only=True)
            if state["course"] != self._identity:
                raise UserError(
                    f"{self._folder} holds a training with {state['course']}; give the same settings to "
                    "resume it, or another --output"
                )
            self._network.load_state_dict(state["network"])
            self._optimizer.load_state_dict(state["optimizer"])
            self.curve = [Point(*point) for point in state["curve"]]
        except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise UserError(f"{self._state} cannot be read; remove it to start again") from error


def _exercise(graph: Graph, rng: random.Random) -> Exercise:
    return Exercise.of(coarse(random_task(graph, rng)))


def _write(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
