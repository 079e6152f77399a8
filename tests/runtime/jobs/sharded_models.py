"""A language model with each kind of weight that sharding must handle."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.zoo import padded_text, sgd

WIDTH, VOCABULARY = 32, 97


class Layer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)

    def forward(self, x, positions):
        return x + self.down(self.up(self.norm(x + positions)).tanh())


class Stacked(nn.Module):
    """Its weight has too few rows to be sharded along them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, WIDTH, 256) / 16)
        self.offset = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, _):
        return x + self.offset + self.gain * torch.einsum("btd,edf->btf", x, self.weight)[..., :WIDTH].tanh()


class Awkward(nn.Module):
    """Has tied, shared, frozen, unused and large weights, and a view of one that every layer reads."""

    def __init__(self, tied):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(17, WIDTH) / 4)
        self.layers = nn.ModuleList([Layer(45), Layer(2**14), Stacked(), Layer(64), Layer(45)])
        self.layers[3].requires_grad_(False)
        self.layers[1].norm = self.layers[0].norm
        self.unused = nn.Linear(WIDTH, 5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.embed.weight, std=0.2)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask, labels):
        x, positions = self.embed(input_ids), self.positions[: input_ids.shape[1]]
        for layer in self.layers:
            x = layer(x, positions)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def awkward(tied=True):
    data = padded_text()
    return Training(lambda: Awkward(tied), data, sgd, eval_dataset=data[:7])


class Deep(nn.Module):
    """Sixteen frozen layers of 1 MiB, after a small one that trains."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 512)
        self.layers = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(16)).requires_grad_(False)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()


def deep(peak_file=None):
    def note_peak(*_):
        Path(peak_file).write_text(str(torch.cuda.max_memory_allocated()))

    data = [(row,) for row in torch.randn(8, 4, generator=torch.Generator().manual_seed(0))]
    return Training(Deep, data, sgd, eval_dataset=data, on_metrics=note_peak if peak_file else None)
