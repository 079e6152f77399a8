"""Jobs that train in a moment, for tests of what a run stores."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from autostage.runtime import Training


def _training(model, rate=0.05, shift=0.0, width=24, **more):
    return Training(
        model,
        torch.linspace(-9, 9, 32 * width).sin().view(32, width) + shift,
        lambda named: torch.optim.SGD(named, lr=rate, momentum=0.9),
        loss=lambda net, batch: (net(batch) - batch.flip(1)).square().mean(),
        **more,
    )


def plain(rate=0.05, shift=0.0, hidden=32):
    return _training(
        lambda: nn.Sequential(nn.Linear(24, hidden), nn.Tanh(), nn.Linear(hidden, 24)), rate, shift
    )


class Scaled(nn.Linear):
    gain = 0.5

    def forward(self, x):
        return super().forward(x) * self.gain

    def get_extra_state(self):
        return torch.tensor(self.gain)

    def set_extra_state(self, state):
        self.gain = state.item()


@dataclass
class Offset:
    value: float


class Shifted(nn.Linear):
    offset = Offset(0.0)

    def forward(self, x):
        return super().forward(x).tanh() + self.offset.value

    def get_extra_state(self):
        return {"offset": self.offset}

    def set_extra_state(self, state):
        self.offset = state["offset"]


def with_extra_state():
    return nn.Sequential(Shifted(24, 24), nn.Linear(24, 24), nn.Tanh(), Scaled(24, 24))


def extra_state(weights):
    return _training(with_extra_state, weights=weights)


class Transposed(nn.Linear):
    """Its `state_dict` has the weight as another library would store it."""

    def __init__(self):
        super().__init__(24, 24)
        self.register_state_dict_post_hook(lambda _, state, prefix, __: _transpose(state, prefix))
        self.register_load_state_dict_pre_hook(lambda _, state, prefix, *__: _transpose(state, prefix))


def _transpose(state, prefix):
    state[f"{prefix}weight"] = state[f"{prefix}weight"].T.contiguous()


def with_hooks():
    return nn.Sequential(Transposed(), nn.Tanh(), Transposed())


def hooks(weights):
    return _training(with_hooks, weights=weights)


class Growing(nn.Linear):
    """Each pass changes its sparse buffer, and the first makes two more buffers."""

    def __init__(self):
        super().__init__(24, 24)
        self.register_buffer("mixing", torch.eye(24).to_sparse())
        self.register_buffer("passes", None)

    def forward(self, x):
        if self.passes is None:
            self.passes = torch.zeros(())
            self.register_buffer("scratch", torch.ones(3), persistent=False)
        self.passes += 1
        self.scratch *= 0.9
        self.mixing = self.mixing * 0.9
        return super().forward(x @ self.mixing.to_dense()) * self.scratch[0] / self.passes.item()


def growing():
    return _training(Growing)


class Counting(torch.optim.SGD):
    """It keeps a count outside its `state`."""

    count = 0

    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            weight.grad /= self.count
        super().step()


def odd_optimizer(kind):
    optimizers = {
        "counting": lambda named: Counting(named, lr=0.5 * named[0][1].std().item()),
        "lbfgs": lambda named: torch.optim.LBFGS([weight for _, weight in named], lr=0.1, max_iter=2),
    }
    return replace(plain(), optimizer=optimizers[kind])
