"""A tiny language model, with the losses and data sets that a split could get wrong."""

import random
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from autostage.runtime import Training
from tests.runtime.jobs.regressions import WIDTH
from tests.runtime.jobs.zoo import VOCABULARY, sgd, tokens


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).view(*x.shape[:2], 3, 2, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))


class LanguageModel(nn.Module):
    def __init__(self, layers=2, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def logits(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def forward(self, ids, labels):
        return F.cross_entropy(self.logits(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def padded(seed=1):
    """Samples 2 and 3 have no label at all, so one micro-batch of two is fully masked."""
    lengths = [1 if index in (2, 3) else 2 + index * 7 % 11 for index in range(40)]
    return [
        (ids, ids.masked_fill(torch.arange(12) >= n, -100))
        for ids, n in zip(tokens(seed), lengths, strict=True)
    ]


def language_model(layers=2, dropout=0.0, optimizer="sgd", evaluate=False):
    def grouped(named):
        by_name = dict(named)  # A stage that lacks this one must still be able to name it.
        groups = [
            {"params": [by_name["embed.weight"]], "lr": 0.02},
            {"params": [p for n, p in named if n != "embed.weight"], "weight_decay": 0.01},
        ]
        if optimizer == "adamw":
            return torch.optim.AdamW(groups, lr=0.01)
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9)

    return Training(
        lambda: LanguageModel(layers, dropout),
        padded(),
        grouped,
        scheduler=lambda built: torch.optim.lr_scheduler.StepLR(built, 2, 0.7),
        eval_dataset=padded(seed=5)[:13] if evaluate else None,
    )


def masked_loss(style, branching=False):
    class Branching(LanguageModel):
        def logits(self, ids):
            return super().logits(ids if ids.max() >= 0 else -ids)

    def loss(model, batch):
        ids, labels = batch
        logits, mask = model.logits(ids), labels != -100
        each = F.cross_entropy(logits.transpose(1, 2), ids, reduction="none")
        if style == "divided by the mask's sum":
            return (each * mask).sum() / mask.sum().clamp(min=1)
        if style == "mean of a selection":
            return each[mask].mean()
        if style == "class weights":
            return F.cross_entropy(logits.transpose(1, 2), labels, torch.linspace(0.1, 2, VOCABULARY))
        if style == "after an accuracy":
            model.accuracy = (logits.argmax(-1) == labels).float().sum() / mask.sum().clamp(min=1)
            return F.cross_entropy(logits.transpose(1, 2), labels)
        if style == "in a region, with a learned weight":
            with torch.autocast(ids.device.type, enabled=False):
                weight = model.blocks[0].norm.bias[0]
                return weight.neg().exp() * F.cross_entropy(logits.transpose(1, 2), labels) + weight
        if style == "skipped without labels":
            return F.cross_entropy(logits.transpose(1, 2), labels) if mask.any() else 0 * logits.sum()
        if style == "one mean for each sample":
            rows = zip(logits, ids.masked_fill(~mask & (torch.arange(12) > 0), -100), strict=True)
            return torch.stack([F.cross_entropy(*row) for row in rows]).mean()
        others = ids.masked_fill(mask, -100)
        total = F.cross_entropy(logits.transpose(1, 2), labels)
        total += 0.5 * F.nll_loss(logits.log_softmax(-1).transpose(1, 2), others)
        return total + 0.1 * logits.square().mean()

    return replace(language_model(), loss=loss, model=Branching if branching else LanguageModel)


def pad_to_longest(samples):
    return [pad_sequence([s[i] for s in samples], True, value) for i, value in enumerate((0, -100))]


def ragged(recurrent=False, evaluate=False):
    class Recurrent(LanguageModel):
        def __init__(self):
            super().__init__(1)
            self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

        def logits(self, ids):
            return self.head(self.lstm(self.embed(ids))[0])

    data = [(ids[: 3 + index * 3 % 7 + index // 8],) * 2 for index, ids in enumerate(tokens())]
    model = Recurrent if recurrent else LanguageModel
    return Training(model, data, sgd, collate_fn=pad_to_longest, eval_dataset=data[:11] if evaluate else None)


def ragged_without_collate():
    return replace(ragged(), collate_fn=None)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        yield from padded()[:13][rank::ranks]


def streamed():
    return replace(language_model(), dataset=Stream())


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        ids = (tokens()[index] + random.randrange(9) + torch.randint(9, ())) % VOCABULARY
        return ids, ids


def augmented():
    return replace(language_model(), dataset=Augmented())


def bad_evaluation():
    return replace(language_model(), eval_dataset=[*padded()[:4], (tokens()[0] + VOCABULARY, tokens()[0])])


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(base.in_features, 2, bias=False),
            nn.Linear(2, base.out_features, bias=False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora():
    def model():
        built = LanguageModel(4).requires_grad_(False)
        for block in built.blocks[2:]:  # so that a first stage may have nothing to train
            block.qkv, block.out = LoRA(block.qkv), LoRA(block.out)
        return built

    return Training(model, padded(), lambda named: sgd([(n, p) for n, p in named if p.requires_grad]))
