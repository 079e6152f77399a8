"""The policy's training loop, which saves to a folder from which it can be resumed."""

import csv
import io
import pickle
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch

from autostage.api.errors import UserError
from autostage.placement.placers.learned.policy import SHIPPED, VERSION, Variant
from autostage.placement.placers.learned.training.dataset import TaskDataset
from autostage.placement.placers.learned.training.network import PolicyNetwork
from autostage.placement.placers.learned.training.updates import imitate, improve

_TASKS, _HELD_OUT, _TASKS_PER_ROUND = 1000, 40, 8
_IMITATING_ROUNDS, _STEPS_OF_IMITATION = 100, 10
"""The first rounds imitate, but at most a quarter of all."""
_IMITATION_RATE, _PPO_RATE = 3e-3, 1e-3
_POINTS, _ROUNDS_BETWEEN_POINTS = 20, 10
"""The learning curve has at most so many points, at least so many rounds apart. Each is a checkpoint."""


@dataclass(frozen=True)
class TrainerSettings:
    """The settings that identify a training. Resuming needs the same ones."""

    seed: int
    rounds: int
    variant: Variant


class CurvePoint(NamedTuple):
    """A point of the learning curve: step time over that of a perfect balance, on tasks that are held out.

    `median` and `best` are over each task's samples, and then geometric means over the tasks.
    """

    round: int
    median: float
    best: float


class PolicyTrainer:
    """Trains the policy by imitation and then by PPO."""

    def __init__(self, settings: TrainerSettings, folder: Path) -> None:
        torch.set_num_threads(1)  # Sums then come out the same on any number of cores.
        torch.manual_seed(settings.seed)
        self._settings, self._folder, self._state = settings, folder, folder / "course.pt"
        self._network = PolicyNetwork(settings.variant)
        self._optimizer = torch.optim.Adam(self._network.parameters(), betas=(0.9, 0.99))
        self.curve: list[CurvePoint] = []
        if self._state.exists():
            self._resume()

    @property
    def rounds_done(self) -> int:
        return self.curve[-1].round if self.curve else 0

    def run(self, dataset: TaskDataset) -> Iterator[int]:
        """Yields the number of each round as it ends."""
        seed, rounds = self._settings.seed, self._settings.rounds
        imitating, tasks = min(_IMITATING_ROUNDS, rounds // 4), min(_TASKS, 2 * rounds)
        if not self.curve:
            self._record(0, dataset)
        for number in range(self.rounds_done + 1, rounds + 1):
            rng, rates = np.random.default_rng([seed, number]), self._optimizer.param_groups[0]
            if number <= imitating:
                rates["lr"] = _IMITATION_RATE * _tapering(number / imitating)
                for numbers in rng.choice(tasks, (_STEPS_OF_IMITATION, _TASKS_PER_ROUND)).tolist():
                    imitate(self._network, self._optimizer, list(map(dataset.demonstration, numbers)))
            else:
                rates["lr"], policy = _PPO_RATE * _tapering(number / rounds), self._network.policy()
                demonstrations = map(dataset.demonstration, rng.choice(tasks, _TASKS_PER_ROUND).tolist())
                improve(
                    self._network,
                    self._optimizer,
                    [one.training_task.sample(policy, rng) for one in demonstrations],
                )
            if number % max(rounds // _POINTS, _ROUNDS_BETWEEN_POINTS) == 0 or number == rounds:
                self._record(number, dataset)
            yield number

    def _record(self, number: int, dataset: TaskDataset) -> None:
        policy, rng = self._network.policy(), np.random.default_rng(0)
        held_out = dataset.held_out(min(_HELD_OUT, 2 + self._settings.rounds))
        slowdowns = [one.sample(policy, rng).slowdowns for one in held_out]
        figures = (round(geometric_mean(map(pick, slowdowns)), 4) for pick in (np.median, np.min))
        self.curve.append(CurvePoint(number, *figures))
        table, state = io.StringIO(), io.BytesIO()
        csv.writer(table, lineterminator="\n").writerows([CurvePoint._fields, *self.curve])
        learnt = {"network": self._network.state_dict(), "optimizer": self._optimizer.state_dict()}
        # The file and this key keep their released name, so that a stored training still resumes.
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
            self.curve = [CurvePoint(*point) for point in state["curve"]]
        except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise UserError(f"{self._state} cannot be read; remove it to start again") from error


def _tapering(part_done: float) -> float:
    return min(2 * (1 - part_done) + 0.03, 1)


def _write(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
