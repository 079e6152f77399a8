"""A GPT with few tokens in a step, on text that it can learn."""

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from benchmarks.training.models import WIDTH, GPTBlock
from benchmarks.training.turns import take_turns

BATCH_SIZE = 8
_LAYERS, _VOCABULARY, _LENGTH, _SAMPLES, _SUCCESSORS = 6, 256, 32, 4096, 4


def _model() -> nn.Module:
    blocks = (GPTBlock() for _ in range(_LAYERS))
    return nn.Sequential(
        nn.Embedding(_VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, _VOCABULARY)
    )


def _text() -> torch.Tensor:
    """Each token is followed by one of four, so the loss can fall from 5.5 to about 1.4."""
    random = torch.Generator().manual_seed(1)
    successors = torch.randint(_VOCABULARY, (_VOCABULARY, _SUCCESSORS), generator=random)
    tokens = [torch.randint(_VOCABULARY, (_SAMPLES,), generator=random)]
    for _ in range(_LENGTH):
        tokens.append(successors[tokens[-1], torch.randint(_SUCCESSORS, (_SAMPLES,), generator=random)])
    return torch.stack(tokens, 1)


def job(referee: str) -> Training:
    text = _text()
    return Training(
        model=_model,
        dataset=torch.utils.data.TensorDataset(text[:, :-1], text[:, 1:]),
        optimizer=lambda named: take_turns(torch.optim.AdamW(named, lr=1e-3, fused=True), referee),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
    )
