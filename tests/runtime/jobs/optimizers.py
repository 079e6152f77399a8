"""Optimizers and schedulers that a plan may or may not divide, and small jobs that use them."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from torch.utils.data import TensorDataset

from autostage.runtime import Training


class Lion(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                weight -= group["lr"] * average.lerp(weight.grad, 0.1).sign()
                average.lerp_(weight.grad, 0.01)


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def clip(optimizer, *_, limit=0.05):
    nn.utils.clip_grad_norm_(weights_of(optimizer), limit)


class ClipsWhen(optim.SGD):
    def __init__(self, params, when, limit=0.05):
        super().__init__(params, lr=0.1)
        self.when, self.limit, self.count = when, limit, 0

    def step(self):
        self.count += 1
        if self.when(self.count):
            clip(self, limit=self.limit)
        super().step()


class Noisy(optim.SGD):
    def step(self):
        for weight in weights_of(self):
            weight.grad += 0.01 * torch.randn_like(weight)
        super().step()


class NeedsGpu(optim.SGD):
    def step(self):
        raise RuntimeError("only for CUDA tensors")


class Presets(optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.01)


class Lookahead(optim.Optimizer):
    """Its momentum is another optimizer's, its slow weights are in a table, and its counter has a name."""

    def __init__(self, params, slow=dict):
        self.inner, self.slow = optim.SGD(params, lr=0.1, momentum=0.9), slow()
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self):
        weights = weights_of(self)
        if not self.slow:
            copies = [weight.clone() for weight in weights]
            self.slow = copies if self.slow == [] else dict(zip(weights, copies, strict=True))
        self.inner.step()
        self.state["steps"] = self.state.get("steps", 0) + 1
        for index, weight in enumerate(weights if self.state["steps"] % 3 == 0 else ()):
            weight.copy_(self.slow[index if type(self.slow) is list else weight].lerp_(weight, 0.5))


class KeepsFunctions(optim.SGD):
    def step(self):
        for weight in weights_of(self):
            self.state[weight]["decay"] = lambda step: 1 / step
        super().step()


class WarmUp(LRScheduler):
    def get_lr(self):
        return [rate * min(1, (self.last_epoch + 1) / 10) for rate in self.base_lrs]


def by_gradient_norm(optimizer):
    def factor(_):
        return 1 / (1 + sum(float(w.grad.norm()) for w in weights_of(optimizer) if w.grad is not None))

    return LambdaLR(optimizer, factor)


def by_width(named, kind=optim.SGD):
    return kind([{"params": [weight], "lr": 1 / weight.shape[-1]} for _, weight in named])


def network():
    return nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 8), nn.Tanh(), nn.Linear(8, 3))


def training(optimizer, scheduler=None, model=network, samples=40, **fields):
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(*(torch.randn(samples, width, generator=generator) for width in (6, 3)))
    return Training(model, data, optimizer, _loss, scheduler=scheduler, **fields)


def _loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def rates_by_width():
    return training(lambda named: by_width(named, optim.Adagrad))


def lbfgs():
    return training(lambda named: optim.LBFGS(named, lr=0.3, max_iter=3, history_size=4))


def lookahead(listed=False):
    return training(lambda named: Lookahead(named, list if listed else dict))


def keeps_functions():
    return training(KeepsFunctions)


def noisy():
    return training(lambda named: Noisy(named, lr=0.1))


def plateau(evaluates=False):
    """No epoch is ever good enough, so each after the first halves the rate."""
    return training(
        lambda named: optim.SGD(named, lr=0.1),
        lambda optimizer: ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9),
        samples=16,
        eval_dataset=[(torch.ones(6), torch.ones(3))] if evaluates else None,
    )


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.average = network(), network().requires_grad_(False)

    def forward(self, inputs):
        return self.net(inputs)


def averaged():
    """A hook finds the model, and its weights, where the factory last left them."""
    last = {}

    def model():
        last["model"] = Averaged()
        last["weights"] = list(last["model"].net.parameters())
        return last["model"]

    def average(*_):
        for mean, weight in zip(last["model"].average.parameters(), last["weights"], strict=True):
            mean.lerp_(weight.detach(), 0.5)

    def optimizer(named):
        built = optim.SGD([weight for _, weight in named if weight.requires_grad], lr=0.1)
        built.register_step_pre_hook(clip)
        built.register_step_post_hook(average)
        return built

    return training(optimizer, model=model)


class DroppedUnits(nn.Module):
    """Hidden units that start alike stay alike for as long as they get the same masks."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.first, self.up, self.down = nn.Linear(6, 6), nn.Linear(6, 8), nn.Linear(8, 3)
        with torch.no_grad():
            self.up.weight[4:], self.up.bias[4:] = self.up.weight[:4], self.up.bias[:4]
            self.down.weight[:, 4:] = self.down.weight[:, :4]

    def forward(self, inputs):
        tokens = F.dropout(torch.stack([inputs, -inputs, inputs**2], 1), 0.3, self.training)
        hidden = self.up(self.first(tokens).tanh())
        if self.attention:
            heads = hidden.view(-1, 3, 2, 4).transpose(1, 2)
            hidden = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
            hidden = hidden.transpose(1, 2).reshape(-1, 3, 8)
        else:
            hidden = F.dropout(F.gelu(hidden), 0.5, self.training)
        return self.down(hidden).mean(1)


def dropped_units(attention):
    return training(lambda named: optim.SGD(named, lr=0.1), model=lambda: DroppedUnits(attention))
