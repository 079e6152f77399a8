"""Rollouts: placements of one task, with what the policy observed as each group was placed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from autostage.placement.placers.learned.episodes import Episodes
from autostage.placement.placers.learned.features import Float32s, features_of, scale_of
from autostage.placement.placers.learned.local_search.groups import Indices
from autostage.placement.placers.learned.local_search.task import Floats, PlacementTask
from autostage.placement.placers.learned.policy import Policy
from autostage.placement.placers.learned.training.network import PolicyNetwork

_PLACEMENTS = 24

Observation = tuple[Float32s, NDArray[np.bool_]]


class TrainingTask(NamedTuple):
    """A placement task with its features, from which rollouts are sampled or replayed."""

    task: PlacementTask
    features: Float32s

    @classmethod
    def of(cls, task: PlacementTask) -> "TrainingTask":
        return cls(task, features_of(task))

    def sample(self, policy: Policy, rng: np.random.Generator) -> "Rollouts":
        encoded, seen = policy.encode(self.features, self.task.groups.edges), list[Observation]()
        placements = policy.sample(
            self.task, encoded, _PLACEMENTS, rng, lambda *observation: seen.append(observation)
        )
        return self._rollouts(placements, seen)

    def replay(self, placements: Indices) -> "Rollouts":
        batch, seen = Episodes(self.task, len(placements)), []
        for devices in placements.T:
            seen.append(batch.observe())
            batch.place(devices)
        return self._rollouts(placements, seen)

    def _rollouts(self, placements: Indices, seen: list[Observation]) -> "Rollouts":
        devices, allowed = (torch.from_numpy(np.stack(steps)) for steps in zip(*seen, strict=True))
        ideal = self.task.tables.microbatches * scale_of(self.task).pace_seconds
        slowdowns = self.task.seconds(placements) / ideal
        return Rollouts(self, devices, allowed, torch.from_numpy(placements.T), slowdowns)


class Rollouts(NamedTuple):
    """A batch of finished placements of one task. The tensors are indexed by group, then by placement."""

    training_task: TrainingTask
    devices: torch.Tensor
    allowed: torch.Tensor
    chosen: torch.Tensor
    slowdowns: Floats
    """Each placement's step over that of a perfect balance."""

    def of_chosen(self, per_device: torch.Tensor) -> torch.Tensor:
        return per_device.gather(-1, self.chosen[..., None])[..., 0]


def log_probs(network: PolicyNetwork, batch: Sequence[Rollouts]) -> list[torch.Tensor]:
    """Returns the log-probability of every device at every step. The batch's graphs are encoded as one."""
    sizes = [len(one.training_task.features) for one in batch]
    offsets = np.cumsum([0, *sizes[:-1]])
    edges = np.concatenate(
        [one.training_task.task.groups.edges + at for one, at in zip(batch, offsets, strict=True)]
    )
    rows = np.concatenate([one.training_task.features for one in batch])
    encoded = network.encode(torch.from_numpy(rows), torch.from_numpy(edges.T.copy())).split(sizes)
    return [
        network.scores(groups, one.devices).masked_fill(~one.allowed, -1e4).log_softmax(-1)
        for one, groups in zip(batch, encoded, strict=True)
    ]
