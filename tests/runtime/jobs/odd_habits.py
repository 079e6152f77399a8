"""Models, optimizers and losses that each have one habit that a trace could lose."""

import random
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from autostage.runtime import Training
from tests.runtime.jobs.regressions import WIDTH, layer, pairs, regression
from tests.runtime.jobs.zoo import sgd


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


reverse = Reverse.apply
CALLS = 0
WEIGHTS = torch.linspace(1, 2, WIDTH)


class Odd(nn.Module):
    """Four layers with one habit between the second and the third."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls, self.previous, self.history = habit, 0, None, []
        self.first, self.second, self.third, self.last = (layer() for _ in range(4))
        self.inner, self.stack = layer(), nn.Sequential(layer(), layer())
        self.register_buffer("seen", torch.zeros(()), persistent=False)
        self.register_buffer("average", torch.zeros(()))
        self.unused = nn.Linear(2, 2)
        self.projection = torch.randn(WIDTH, WIDTH)
        self.offsets = [torch.ones(WIDTH)]
        self.scale = nn.Parameter(torch.tensor(1.5))
        if habit == "module hook":
            self.second.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
        if habit == "weight hook":
            self.third[0].weight.register_hook(lambda gradient: gradient * 3)
        if habit == "forward hook":
            self.second.register_forward_hook(lambda _, inputs, output: output * 2)

    def forward(self, x):
        global CALLS
        x = self.second(self.first(x)) * self.scale
        match self.habit:
            case "autograd function":
                x = reverse(x, 2.0)
            case "tensor hook":
                x.register_hook(lambda gradient: gradient * 3)
            case "no_grad":
                with torch.no_grad():
                    offset = self.first(x)
                x = x + offset
            case "plain tensor attribute":
                x = x @ self.projection
            case "updated tensor attribute":
                x = x + self.projection[0]
                self.projection.mul_(0.5)
            case "updated tensor in a list":
                x = x + self.offsets[0]
                self.offsets[0].mul_(0.5)
            case "updated literal":
                literal = torch.tensor([1.0])
                x = x + literal
                literal.mul_(0.5)
            case "scratch attribute":
                self.features = x
                x = self.features * 2
            case "reentrant checkpoint":
                x = torch.utils.checkpoint.checkpoint(self.inner, x, use_reentrant=True)
            case "function in a region":
                with torch.autocast("cpu", enabled=False):
                    x = reverse(x, 2.0)
            case "weight read from outside":
                x = x + self.stack[0][0].weight.sum()
            case "buffer counter":
                self.seen += 1
                x = x * (1 + 0.1 * self.seen)
            case "replaced buffer":
                self.average = 0.9 * self.average + 0.1 * x.detach().mean()
            case "len":
                x = x.view(len(x), 2, -1).flip(1).flatten(1)
            case "loop over samples":
                x = torch.stack([row * 2 for row in x])
            case "branch on values":
                x = x * 2 if x.abs().max() < 100 else x  # the branch
            case "counter":
                self.calls += 1  # the counter
                x = x * (1 + 0.1 * self.calls)
            case "global counter":
                CALLS += 1  # the global counter
            case "history":
                self.history.append(1)  # the history
            case "carried tensor":
                x = x if self.previous is None else x + self.previous
                self.previous = x.detach()  # the carried tensor
            case "python random":
                x = x * (1 + 0 * random.random())  # the python random
            case "wrong shape":
                x = x @ torch.ones(3, 3)  # the wrong shape
        return self.last(self.third(self.stack(x)))


def odd(habit):
    return regression(lambda: Odd(habit))


class NormalisedSGD(torch.optim.Optimizer):
    """Divides by the norm of all gradients, and counts its steps in its groups."""

    def __init__(self, named):
        super().__init__([parameter for _, parameter in named], {"steps": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        moving = [parameter for parameter in group["params"] if parameter.grad is not None]
        norm = torch.stack([parameter.grad.norm() for parameter in moving]).norm()
        for parameter in moving:
            parameter -= 0.1 * parameter.grad / norm / group["steps"]


def normalised():
    return replace(odd(None), optimizer=NormalisedSGD)


class Shrink(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.rule = lambda step: 1 / (1 + step)
        super().__init__(optimizer)

    def get_lr(self):
        return [base * self.rule(self.last_epoch) for base in self.base_lrs]


def scheduled(total=None):
    def one_cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total)

    return replace(odd(None), scheduler=one_cycle if total else Shrink)


def uncoupled(how):
    def loss(model, batch):
        left, right = model(batch[0]), batch[1]
        return {
            "constant weights": lambda: ((left - right).square().mean(0) * WEIGHTS).sum() / WEIGHTS.sum(),
            "own row": lambda: left[torch.arange(len(left)), right.argmax(1)].mean(),
            "sum over batch size": lambda: (left - right).square().sum() / left.shape[0],
            "weighted terms": lambda: F.l1_loss(left, right) + 0.1 * model.first[0].weight.norm(),
            "batchmean": lambda: F.kl_div(left.log_softmax(1), right.softmax(1), reduction="batchmean"),
            "norm of each": lambda: (left - right).norm(dim=1).mean(),
        }[how]()

    return replace(odd(None), loss=loss)


class Stacked(nn.Module):
    """Three experts in one weight, which two replicas cannot divide along its first dimension."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 512, WIDTH) / 20)

    def forward(self, x):
        return (
            torch.einsum("bw,ehw->beh", x, self.experts).tanh().flatten(1) @ self.experts.flatten(0, 1)
        ).tanh()


def stacked():
    return regression(lambda: nn.Sequential(Stacked(), layer(), Stacked()))


@dataclass
class Record:
    inputs: torch.Tensor
    targets: torch.Tensor
    names: list[str]


def records():
    def collate(samples):
        inputs, targets = torch.utils.data.default_collate(samples)
        return Record(inputs, targets, [f"{sample[0][0]:.3f}" for sample in samples])

    return Training(
        lambda: Odd(None),
        pairs(),
        sgd,
        lambda net, b: F.mse_loss(net(b.inputs), b.targets),
        collate_fn=collate,
    )
