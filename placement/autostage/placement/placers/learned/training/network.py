"""The policy's network, with gradients. `Policy` runs its weights without torch."""

import torch
from torch import nn
from torch_geometric.nn import SAGEConv

from autostage.placement.placers.learned import episodes, features
from autostage.placement.placers.learned.policy import HEAD_WIDTH, LAYERS, WIDTH, Policy, Variant


class PolicyNetwork(nn.Module):
    """A GraphSAGE encoder of the groups, and a head that scores each device for a group."""

    def __init__(self, variant: Variant = Variant.FULL) -> None:
        super().__init__()
        self.embed = nn.Linear(len(features.NAMES), WIDTH)
        self.from_sources = nn.ModuleList(SAGEConv(WIDTH, WIDTH) for _ in range(LAYERS))
        self.from_readers = nn.ModuleList(
            SAGEConv(WIDTH, WIDTH, root_weight=False, bias=False) for _ in range(LAYERS)
        )
        self.group = nn.Linear(WIDTH, WIDTH)
        self.device = nn.Linear(len(episodes.NAMES), WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, HEAD_WIDTH)
        self.score = nn.Linear(HEAD_WIDTH, 1, bias=False)
        # What a variant lacks has weights that are zero and get no gradient, so its file is like any other.
        if variant == Variant.NO_STRUCTURE:
            _confine(
                self.embed.weight, torch.tensor([name not in features.STRUCTURE for name in features.NAMES])
            )
        if variant == Variant.MLP:
            for layer in (*self.from_sources, *self.from_readers):
                _confine(layer.get_parameter("lin_l.weight"), torch.tensor(False))

    def encode(self, rows: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        """`edges` has a row of senders and a row of readers."""
        state = self.embed(rows).relu()
        for from_sources, from_readers in zip(self.from_sources, self.from_readers, strict=True):
            state = state + (from_sources(state, edges) + from_readers(state, edges.flip(0))).relu()
        return self.group(state)

    def scores(self, encoded: torch.Tensor, devices: torch.Tensor) -> torch.Tensor:
        """`devices` is indexed by group, placement, device and feature."""
        hidden = (self.device(devices) + encoded[:, None, None]).relu_()
        return self.score(self.head(hidden).relu_())[..., 0]

    def policy(self) -> Policy:
        return Policy({name: values.numpy().copy() for name, values in self.state_dict().items()})


def _confine(weight: torch.Tensor, kept: torch.Tensor) -> None:
    weight.detach().mul_(kept)
    weight.register_hook(lambda gradient: gradient * kept)
