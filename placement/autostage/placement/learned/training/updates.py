"""How the network learns: by imitation at first, then by proximal policy optimisation.

The reward is the simulated step time. Placements of one task are each other's baseline: there is no critic.
"""

from collections.abc import Sequence

import torch

from autostage.placement.learned.training.experience import Experience, log_chances
from autostage.placement.learned.training.network import Network

_EPOCHS, _TASKS_IN_A_STEP, _CLIP, _ENTROPY_BONUS = 2, 4, 0.2, 0.02
_MOST_GRADIENT = 1.0
_MOST_CHANGE = 1.0
"""In the logarithm of a chance. Clipping alone leaves the loss of a bad choice unbounded."""


def imitate(network: Network, optimizer: torch.optim.Optimizer, lessons: Sequence[Experience]) -> None:
    pairs = zip(lessons, log_chances(network, lessons), strict=True)
    _descend(network, optimizer, [-lesson.of_chosen(chances).sum(0).mean() for lesson, chances in pairs])


def improve(network: Network, optimizer: torch.optim.Optimizer, round_: Sequence[Experience]) -> None:
    with torch.no_grad():
        when_sampled = log_chances(network, round_)
    for _ in range(_EPOCHS):
        for first in range(0, len(round_), _TASKS_IN_A_STEP):
            batch = slice(first, first + _TASKS_IN_A_STEP)
            now = log_chances(network, round_[batch])
            _descend(network, optimizer, list(map(_loss, round_[batch], when_sampled[batch], now)))


def _descend(network: Network, optimizer: torch.optim.Optimizer, losses: list[torch.Tensor]) -> None:
    optimizer.zero_grad()
    torch.stack(losses).mean().backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), _MOST_GRADIENT, error_if_nonfinite=True)
    optimizer.step()


def _advantages(experience: Experience) -> torch.Tensor:
    """By rank, which no outlier sways. The best count most, since a search keeps only those."""
    beaten = (experience.slowdowns[:, None] < experience.slowdowns).mean(axis=1) ** 2
    return torch.from_numpy((beaten - beaten.mean()) / (beaten.std() + 1e-6)).float()


def _loss(experience: Experience, when_sampled: torch.Tensor, now: torch.Tensor) -> torch.Tensor:
    ratio, advantages = (
        experience.of_chosen(now - when_sampled).clamp(max=_MOST_CHANGE).exp(),
        _advantages(experience),
    )
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    entropy = -(now.exp() * now).sum(-1)
    return -(gain + _ENTROPY_BONUS * entropy).sum(0).mean()
