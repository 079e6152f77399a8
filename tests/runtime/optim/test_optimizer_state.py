import torch

from autostage.runtime.optim.state import OptimizerState


class LazyMomentum(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.momentum = None

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        self.momentum = self.momentum or {weight: torch.zeros_like(weight)}
        weight -= self.momentum[weight].add_(1)


def test_a_table_that_the_first_step_makes_is_restored():
    weight = torch.nn.Parameter(torch.zeros(2))
    before, resumed = LazyMomentum([weight]), LazyMomentum([weight])
    before.step()
    for slot, value in OptimizerState(before).slots(weight):
        OptimizerState(resumed).put(weight, slot, value.clone())
    resumed.step()
    assert weight.tolist() == [-3, -3]
