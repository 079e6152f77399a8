"""Placements of one task, with what the policy saw as each group was placed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from autostage.placement.branched.groups import Indices
from autostage.placement.branched.task import Floats, Task
from autostage.placement.learned.episodes import Episodes
from autostage.placement.learned.features import Float32s, features_of, scale_of
from autostage.placement.learned.policy import Policy
from autostage.placement.learned.training.network import Network

_PLACEMENTS = 24

Sight = tuple[Float32s, NDArray[np.bool_]]


class Exercise(NamedTuple):
    task: Task
    features: Float32s

    @classmethod
    def of(cls, task: Task) -> "Exercise":
        return cls(task, features_of(task))

    def sample(self, policy: Policy, rng: np.random.Generator) -> "Experience":
        encoded, seen = policy.encode(self.features, self.task.groups.edges), list[Sight]()
        placements = policy.sample(self.task, encoded, _PLACEMENTS, rng, lambda *sight: seen.append(sight))
        return self._experience(placements, seen)

    def replay(self, placements: Indices) -> "Experience":
        under_way, seen = Episodes(self.task, len(placements)), []
        for devices in placements.T:
            seen.append(under_way.observe())
            under_way.place(devices)
        return self._experience(placements, seen)

    def _experience(self, placements: Indices, seen: list[Sight]) -> "Experience":
        devices, allowed = (torch.from_numpy(np.stack(steps)) for steps in zip(*seen, strict=True))
        ideal = self.task.tables.microbatches * scale_of(self.task).pace_seconds
        slowdowns = self.task.seconds(placements) / ideal
        return Experience(self, devices, allowed, torch.from_numpy(placements.T), slowdowns)


class Experience(NamedTuple):
    """The tensors are indexed by group, then by placement."""

    exercise: Exercise
    devices: torch.Tensor
    allowed: torch.Tensor
    chosen: torch.Tensor
    slowdowns: Floats
    """Each placement's step over that of a perfect balance."""

    def of_chosen(self, log_chances: torch.Tensor) -> torch.Tensor:
        return log_chances.gather(-1, self.chosen[..., None])[..., 0]


def log_chances(network: Network, batch: Sequence[Experience]) -> list[torch.Tensor]:
    """Of every device. The graphs are encoded as one."""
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
