"""How the network learns: by imitation at first, then by proximal policy optimisation.

The reward is the simulated step time. Placements of one task are each other's baseline: there is no critic.
"""

from collections.abc import Sequence

import torch

from autostage.placement.placers.learned.training.network import PolicyNetwork
from autostage.placement.placers.learned.training.rollouts import Rollouts, log_probs

_EPOCHS, _TASKS_IN_A_STEP, _CLIP, _ENTROPY_BONUS = 2, 4, 0.2, 0.02
_MOST_GRADIENT = 1.0
_MOST_CHANGE = 1.0
"""A cap on the log of PPO's probability ratio. Clipping alone leaves the loss of a bad choice unbounded."""


def imitate(
    network: PolicyNetwork, optimizer: torch.optim.Optimizer, demonstrations: Sequence[Rollouts]
) -> None:
    pairs = zip(demonstrations, log_probs(network, demonstrations), strict=True)
    _descend(
        network,
        optimizer,
        [-demonstration.of_chosen(predicted).sum(0).mean() for demonstration, predicted in pairs],
    )


def improve(network: PolicyNetwork, optimizer: torch.optim.Optimizer, round_: Sequence[Rollouts]) -> None:
    """Runs the PPO updates of one round."""
    with torch.no_grad():
        when_sampled = log_probs(network, round_)
    for _ in range(_EPOCHS):
        for first in range(0, len(round_), _TASKS_IN_A_STEP):
            batch = slice(first, first + _TASKS_IN_A_STEP)
            now = log_probs(network, round_[batch])
            _descend(network, optimizer, list(map(_loss, round_[batch], when_sampled[batch], now)))


def _descend(network: PolicyNetwork, optimizer: torch.optim.Optimizer, losses: list[torch.Tensor]) -> None:
    optimizer.zero_grad()
    torch.stack(losses).mean().backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), _MOST_GRADIENT, error_if_nonfinite=True)
    optimizer.step()


def _advantages(rollouts: Rollouts) -> torch.Tensor:
    """Returns advantages by rank, which no outlier sways.

    The best count most, since a search keeps only those.
    """
    beaten = (rollouts.slowdowns[:, None] < rollouts.slowdowns).mean(axis=1) ** 2
    return torch.from_numpy((beaten - beaten.mean()) / (beaten.std() + 1e-6)).float()


def _loss(rollouts: Rollouts, when_sampled: torch.Tensor, now: torch.Tensor) -> torch.Tensor:
    ratio, advantages = (
        rollouts.of_chosen(now - when_sampled).clamp(max=_MOST_CHANGE).exp(),
        _advantages(rollouts),
    )
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    entropy = -(now.exp() * now).sum(-1)
    return -(gain + _ENTROPY_BONUS * entropy).sum(0).mean()
