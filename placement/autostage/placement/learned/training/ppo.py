"""One round of proximal policy optimisation, with the simulated step time as the reward.

Placements of the same task are each other's baseline, so there is no critic.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from autostage.placement.branched.task import Task
from autostage.placement.learned.features import Float32s, features_of, scale_of
from autostage.placement.learned.policy import Policy
from autostage.placement.learned.training.network import Network

PLACEMENTS = 24
"""For each task of a round."""
_EPOCHS, _TASKS_IN_A_STEP, _CLIP = 2, 4, 0.2
_MOST_GRADIENT = 1.0


class Exercise(NamedTuple):
    task: Task
    features: Float32s

    @classmethod
    def of(cls, task: Task) -> "Exercise":
        return cls(task, features_of(task))

    def sample(self, policy: Policy, rng: np.random.Generator) -> "Experience":
        task, seen = self.task, []
        encoded = policy.encode(self.features, task.groups.edges)
        placements = policy.sample(task, encoded, PLACEMENTS, rng, lambda *step: seen.append(step))
        devices, allowed = (torch.from_numpy(np.stack(steps)) for steps in zip(*seen, strict=True))
        ideal = task.tables.microbatches * scale_of(task).pace_seconds
        return Experience(
            self, devices, allowed, torch.from_numpy(placements.T), task.seconds(placements) / ideal
        )


@dataclass
class Experience:
    """The tensors are indexed by group, then by placement."""

    exercise: Exercise
    devices: torch.Tensor
    allowed: torch.Tensor
    chosen: torch.Tensor
    slowdowns: np.ndarray
    """Each placement's step over that of a perfect balance."""
    log_chances: torch.Tensor | None = None
    """Of what was chosen, when it was."""

    @property
    def advantages(self) -> torch.Tensor:
        """By rank, which no outlier sways. The best count most, since a search keeps only those."""
        beaten = (self.slowdowns[:, None] < self.slowdowns).mean(axis=1) ** 2
        return torch.from_numpy((beaten - beaten.mean()) / (beaten.std() + 1e-6)).float()


def improve(
    network: Network, optimizer: torch.optim.Optimizer, round_: Sequence[Experience], bonus: float
) -> None:
    """`bonus` rewards entropy."""
    with torch.no_grad():
        for experience, log_chances in zip(round_, _log_chances(network, round_), strict=True):
            experience.log_chances = _of_chosen(log_chances, experience)
    for _ in range(_EPOCHS):
        for first in range(0, len(round_), _TASKS_IN_A_STEP):
            batch = round_[first : first + _TASKS_IN_A_STEP]
            losses = [
                _loss(one, log, bonus) for one, log in zip(batch, _log_chances(network, batch), strict=True)
            ]
            optimizer.zero_grad()
            torch.stack(losses).mean().backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), _MOST_GRADIENT)
            optimizer.step()


def _log_chances(network: Network, batch: Sequence[Experience]) -> list[torch.Tensor]:
    sizes = [len(one.exercise.features) for one in batch]
    offsets = np.cumsum([0, *sizes[:-1]])
    edges = np.concatenate(
        [one.exercise.task.groups.edges + at for one, at in zip(batch, offsets, strict=True)]
    )
    rows = np.concatenate([one.exercise.features for one in batch])
    encoded = network.encode(torch.from_numpy(rows), torch.from_numpy(edges.T.copy())).split(sizes)
    return [
        network.scores(groups, one.devices).masked_fill(~one.allowed, -1e4).log_softmax(-1)
        for one, groups in zip(batch, encoded, strict=True)
    ]


def _of_chosen(log_chances: torch.Tensor, experience: Experience) -> torch.Tensor:
    return log_chances.gather(-1, experience.chosen[..., None])[..., 0]


def _loss(experience: Experience, log_chances: torch.Tensor, bonus: float) -> torch.Tensor:
    assert experience.log_chances is not None
    ratio, advantages = (
        (_of_chosen(log_chances, experience) - experience.log_chances).exp(),
        experience.advantages,
    )
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    entropy = -(log_chances.exp() * log_chances).sum(-1)
    return -(gain + bonus * entropy).sum(0).mean()
