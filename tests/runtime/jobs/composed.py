"""Random jobs, put together from parts that keep samples apart and parts that couple them."""

import random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.odd_habits import NormalisedSGD

LENGTH, WIDTH, CLASSES = 5, 12, 4


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x / (1 + x.abs())

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()).square()


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - 0.5 * gradient.mean(0)


class ClippedGradient(CentredGradient):
    @staticmethod
    def backward(ctx, gradient):
        return 1e-3 * (gradient / 1e-3).tanh()


def two_views(m, h):
    first, second = m.linear(torch.cat([h, h.flip(1)])).tanh().chunk(2)
    return first * second + h


def masked_write(m, h):
    h = h.clone()
    chosen = h[..., 0] > 0
    h[chosen] = m.linear(h[chosen])
    return h


def sorted_tokens(m, h):
    tokens = h.flatten(0, 1)
    order = tokens[:, 0].argsort()
    return m.linear(tokens[order])[order.argsort()].view_as(h)


def moving_centre(m, h):
    m.centre.lerp_(h.detach().mean((0, 1)), 0.3)
    return h - m.centre


def unread_centre(m, h):
    m.centre.lerp_(h.detach().square().mean((0, 1)), 0.3)
    return h


def counted(m, h):
    m.centre.add_(0.1)
    return h * (1 + m.centre)


def shifted_by_slices(m, h):
    earlier = torch.zeros_like(h)
    earlier[1:] = h[:-1]
    return h + earlier


def with_capacity(m, h):
    chosen = F.one_hot(h[:, 0].argmax(-1), WIDTH)
    return h * ((chosen.cumsum(0) * chosen).sum(1) <= 100)[:, None, None]


def warmed_up(m, h):
    m.steps.add_(1)
    return h - (m.steps / 3 - 1).clamp(0, 1) * h.mean(0)


def time_first_roll(m, h):
    flat = h.transpose(0, 1).reshape(-1, WIDTH)
    return h + flat.roll(1, 0).view(LENGTH, -1, WIDTH).transpose(0, 1)


PER_SAMPLE = {
    "attention": lambda m, h: h + F.scaled_dot_product_attention(m.linear(h), h, h, is_causal=True),
    "scores": lambda m, h: torch.einsum("bts,bsw->btw", (h @ h.transpose(1, 2)).softmax(-1), m.linear(h)),
    "convolution": lambda m, h: F.conv1d(h.mT, m.linear.weight[:, :, None].expand(-1, -1, 3), padding=1).mT,
    "time first": lambda m, h: (
        m.linear(h.transpose(0, 1).flatten(0, 1)).view(LENGTH, -1, WIDTH).transpose(0, 1)
    ),
    "tokens": lambda m, h: F.layer_norm(m.linear(h.reshape(-1, WIDTH)), [WIDTH]).view(len(h), -1, WIDTH),
    "running sum": lambda m, h: h.cumsum(1) / h.square().mean((1, 2), keepdim=True).sqrt(),
    "own row": lambda m, h: h + h[torch.arange(len(h)), h[..., 0].argmax(1)][:, None],
    "top values": lambda m, h: h - h.gather(1, h.topk(2, 1).indices).mean(1, keepdim=True),
    "class token": lambda m, h: torch.cat([m.linear.bias.expand(len(h), 1, -1), h[:, :-1]], 1),
    "group norm": lambda m, h: F.group_norm(h.mT, 2).mT,
    "function": lambda m, h: Softsign.apply(h),
    "noise": lambda m, h: F.dropout(
        h + 1e-8 * (torch.randn_like(h) + torch.poisson(h.abs().detach())), 1e-12
    ),
    "two views": two_views,
    "masked write": masked_write,
    "sorted tokens": sorted_tokens,
}
COUPLING = {
    "batch norm": lambda m, h: m.norm(h.mT).mT,
    "batch norm of tokens": lambda m, h: m.norm(h.reshape(-1, WIDTH)).view_as(h),
    "centred": lambda m, h: h - h.mean(0),
    "barely centred": lambda m, h: h - 0.003 * h.mean((0, 1)),
    "standardised": lambda m, h: h / h.std(),
    "largest": lambda m, h: h / h.abs().amax((0, 1)),
    "softmax over samples": lambda m, h: h + h.softmax(0),
    "mixed up": lambda m, h: 0.7 * h + 0.3 * h.flip(0),
    "running sum over samples": lambda m, h: h + 0.1 * h.cumsum(0),
    "by place": lambda m, h: h * (1 + 0.1 * torch.arange(len(h)))[:, None, None],
    "attention over samples": lambda m, h: F.scaled_dot_product_attention(*[h.transpose(0, 1)] * 3).transpose(
        0, 1
    ),
    "wrong view": lambda m, h: h + h.reshape(LENGTH, -1, WIDTH).transpose(0, 1),
    "nearest": lambda m, h: h + h[torch.cdist(h[:, 0], h[:, 0]).argmax(1)],
    "centred gradient": lambda m, h: CentredGradient.apply(h),
    "clipped gradient": lambda m, h: ClippedGradient.apply(h),
    "shifted by slices": shifted_by_slices,
    "with capacity": with_capacity,
    "warmed up": warmed_up,
    "time first roll": time_first_roll,
    "moving centre": moving_centre,
    "unread centre": unread_centre,
    "counted": counted,
}
BRANCHING = {"numpy noise": lambda m, h: h + 1e-8 * torch.from_numpy(np.random.randn(*h.shape)).to(h.dtype)}


def _errors(out, y):
    return (out - F.one_hot(y, CLASSES)).square()


def _by_task(m, out, y):
    tasks = [rows for rows in (y[:, 0] < 2, y[:, 0] >= 2) if rows.any()]
    return sum(F.cross_entropy(out[rows, 0], y[rows, 0]) for rows in tasks)


def _over_pairs(m, out, y):
    pairs = y[:, :1] < y[:, 0]
    return (F.softplus(out[:, 0, :1] - out[:, 0, 0]) * pairs).sum() / pairs.sum().clamp(min=1)


def _counted_in_a_loop(m, out, y):
    total = count = 0
    for at in range(LENGTH):
        total += (_errors(out, y)[:, at].sum(-1) * (y[:, at] > 0)).sum()
        count += (y[:, at] > 0).sum()
    return total / count


def _count_changed_in_place(m, out, y):
    count = (y > 0).sum().float()
    count *= 4
    count.clamp_(min=60)
    return _errors(out, y).sum() / count


def _balanced(m, out, y):
    load = F.one_hot(out.argmax(-1), CLASSES).float().mean((0, 1))
    load = load + torch.histc(out.argmin(-1).float(), CLASSES, 0, CLASSES) / y.numel()
    return F.cross_entropy(out.mT, y) + 0.02 * (load * out.softmax(-1).mean((0, 1))).sum()


MEANS = {
    "labels": lambda m, out, y: F.cross_entropy(out.mT, y),
    "padded": lambda m, out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=0),
    "class weights": lambda m, out, y: m.criterion(out.mT, y),
    "masked": lambda m, out, y: (_errors(out, y).sum(-1) * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "counted in a loop": _counted_in_a_loop,
    "rare positives": lambda m, out, y: _errors(out, y).sum() / 50 / (y[:, :2].sum(1) > 5).sum().clamp(min=1),
    "soft count": lambda m, out, y: _errors(out, y).sum() / 50 / ((0.004 * y).sum() + 1),
    "selected": lambda m, out, y: _errors(out, y)[y != 2].mean(),
    "sum": lambda m, out, y: _errors(out, y).sum() / 100,
    "sum over size": lambda m, out, y: _errors(out, y).sum() / y.numel(),
    "penalised": lambda m, out, y: _errors(out, y).mean() + 0.1 * m.head.weight.norm(),
}
SCALED = {
    "penalty over size": lambda m, out, y: _errors(out, y).mean() + m.head.weight.square().sum() / len(y),
    "sum and mean": lambda m, out, y: (
        _errors(out, y).sum() / 200 + F.cross_entropy(out.mT, y, ignore_index=1)
    ),
    "root of size": lambda m, out, y: _errors(out, y).mean() / (1 + out.shape[0]) ** 0.5,
}
"""A graph needs only factors for these."""
COUPLED = {
    "root": lambda m, out, y: _errors(out, y).mean().sqrt(),
    "dice": lambda m, out, y: (
        1 - 2 * (out.sigmoid()[..., 0] * (y > 1)).sum() / (out.sigmoid().sum() + y.sum())
    ),
    "contrastive": lambda m, out, y: F.cross_entropy(
        out[:, 0] @ out[:, 1].T, torch.arange(len(y), device=y.device)
    ),
    "ranking": lambda m, out, y: (F.softplus(out[:, 0, :1] - out[:, 0, 0]) * (y[:, :1] < y[:, 0])).mean(),
    "mean over pairs": _over_pairs,
    "hazard": lambda m, out, y: (out[:, 0, 0].logcumsumexp(0) - out[:, 0, 0]).mean(),
    "hardest": lambda m, out, y: _errors(out, y).mean((1, 2)).topk(1).values.mean(),
    "variance": lambda m, out, y: F.cross_entropy(out.mT, y) - 0.1 * out.var(0, correction=0).mean(),
    "count in python": lambda m, out, y: (
        (_errors(out, y).sum(-1) * (y > 0)).sum() / max((y > 0).sum().item(), 1)
    ),
    "count changed in place": _count_changed_in_place,
    "count of a mean": lambda m, out, y: _errors(out, y).sum() / 20 / y.float().mean(0).sum(),
    "hidden pairs": lambda m, out, y: F.margin_ranking_loss(
        out[:, :1, 0], out[None, :, 1, 0], y.new_ones(1, 1), 0.5
    ),
    "product of all pairs": lambda m, out, y: torch.einsum("id,jd->", out[:, 0], out[:, 1]) / 50,
    "by task": _by_task,
    "balanced": _balanced,
}


def _momentum(named):
    return torch.optim.SGD(named, lr=0.03, momentum=0.9)


def _by_width(named):
    groups = [{"params": [weight], "lr": 0.3 / weight.shape[-1]} for _, weight in named]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01)


def _clipping(named):
    def clip(optimizer, *_):
        nn.utils.clip_grad_norm_(
            [weight for group in optimizer.param_groups for weight in group["params"]], 0.3
        )

    optimizer = _momentum(named)
    optimizer.register_step_pre_hook(clip)
    return optimizer


OPTIMIZERS = {
    "momentum": _momentum,
    "by width": _by_width,
    "clipping": _clipping,
    "normalised": NormalisedSGD,
}
_PARTS, _LOSSES = PER_SAMPLE | COUPLING | BRANCHING, MEANS | SCALED | COUPLED


class Part(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.linear, self.after = name, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        if "norm" in name:
            self.norm = (nn.SyncBatchNorm if "tokens" in name else nn.BatchNorm1d)(WIDTH, momentum=0.3)
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, h):
        return (h + self.after(_PARTS[self.name](self, h))).tanh()


class Composed(nn.Module):
    def __init__(self, parts, loss, branches):
        super().__init__()
        self.first, self.parts = nn.Linear(WIDTH, WIDTH), nn.Sequential(*map(Part, parts))
        self.head, self.loss, self.branches = nn.Linear(WIDTH, CLASSES), loss, branches
        self.criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0, 5.0]))

    def forward(self, x, y):
        h = self.first(x)
        if self.branches and h.isnan().any():
            raise ValueError("not a number")
        return _LOSSES[self.loss](self, self.head(self.parts(h)), y)


def training(parts=("tokens",), loss="labels", optimizer="momentum", branches=False):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(40, LENGTH, WIDTH, generator=generator)
    y = torch.randint(CLASSES, (40, LENGTH), generator=generator)
    y[:, -1] = 3  # Every sample has a label that counts.
    return Training(
        lambda: Composed(parts, loss, branches), list(zip(x, y, strict=True)), OPTIMIZERS[optimizer]
    )


class Draw(NamedTuple):
    params: dict
    pins: dict
    group_size: int | None
    is_per_sample: bool


_PINS = [
    {"replicas": 2, "microbatches": 1},
    {"replicas": 2, "microbatches": 2},
    {"replicas": 2, "sharded": True},
    {"replicas": 2, "recompute": True},
    {"stages": 2, "microbatches": 4},
    {"stages": 2, "recompute": True},
    {"stages": 2, "schedule": "zero-bubble"},
    {"microbatches": 8},
]


def draw(seed):
    rng = random.Random(seed)
    branches, coupled = rng.random() < 0.35, rng.choice(["", "", "", "part", "part", "loss", "loss", "both"])
    parts = rng.choices([*PER_SAMPLE, *(BRANCHING if branches else ())], k=2)
    if coupled in ("part", "both"):
        parts.insert(rng.randrange(3), rng.choice([*COUPLING]))
    loss = rng.choice([*COUPLED] if coupled in ("loss", "both") else [*MEANS, *SCALED])
    optimizer = rng.choices([*OPTIMIZERS], [5, 1, 1, 1])[0]
    splits = not branches and optimizer in ("momentum", "by width")
    possible = [pins for pins in _PINS if splits or "stages" not in pins]
    pins = rng.choice([p for p in possible if optimizer == "momentum" or "sharded" not in p])
    group_size = 2 if "microbatches" not in pins and rng.random() < 0.3 else None
    params = {"parts": parts, "loss": loss, "optimizer": optimizer, "branches": branches}
    return Draw(params, pins, group_size, not coupled and not (branches and loss in SCALED))
