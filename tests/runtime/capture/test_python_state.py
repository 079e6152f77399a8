"""A flag that a pass restores or sets only once is no state, unless the first pass differs from the rest."""

from functools import partial

import pytest
import torch
from torch import nn

from autostage.api.resources.job import JobSpec
from autostage.runtime import Training
from autostage.runtime.capture.errors import Uncapturable
from autostage.runtime.capture.export.exporter import LossExporter
from autostage.runtime.tracer.trace import training_layout


class Flagged(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.layer, self.flag, self.seen = habit, nn.Linear(4, 4), False, {}
        self.act = partial(torch.clamp, min=0.5)

    def forward(self, x):
        match self.habit:
            case "restored":
                before, self.flag = self.flag, True
                x = x * (2 if self.flag else 3)
                self.flag = before
            case "installs a hook" if not getattr(self, "installed", False):
                self.layer.register_forward_hook(lambda _, inputs, output: output.tanh())
                self.installed = True
            case "noted in a dict":
                self.seen.setdefault("warned", True)
            case "scales the first pass":
                x = x * (2.0 if self.flag else 3.0)
                self.flag = True
            case "initialises from data" if not self.flag:
                with torch.no_grad():
                    self.layer.bias.copy_(-x.mean(0))
                self.flag = True
            case 0.0 | 0.1 if torch.rand(()) < self.habit:
                x = x.tanh()
            case "assigns data":
                self.layer.bias.data = x.mean(0)
            case "freezes":
                self.layer.bias.requires_grad = False
            case "remakes a callable":
                x = self.act(x)
                self.act = partial(torch.clamp, min=0.5)
            case "changes a callable":
                x = self.act(x)
                self.act = partial(torch.clamp, min=self.act.keywords["min"] / 2)
            case "toggled":
                self.flag = not self.flag
        return self.layer(x).square().mean()


def tracer_of(habit):
    training = Training(lambda: Flagged(habit), [(torch.ones(4),)] * 8, torch.optim.SGD)
    spec = JobSpec(entrypoint="a:b", training={"steps": 1, "globalBatchSize": 4}, devices={"type": "cpu"})
    return LossExporter.of_job(training, training.model(), training_layout(training, spec), spec)


@pytest.mark.parametrize("habit", ["restored", "installs a hook", "noted in a dict", "remakes a callable"])
def test_a_flag_is_no_state(habit):
    tracer = tracer_of(habit)
    for program in (tracer.trace(), tracer.trace()):
        assert sum("tanh" in op.name for op in program.ops) == (habit == "installs a hook")


@pytest.mark.parametrize("habit", ["scales the first pass", "initialises from data", "toggled"])
def test_a_flag_that_tells_passes_apart_is_state(habit):
    with pytest.raises(Uncapturable, match=r"Flagged\.flag carries state.*test_python_state\.py:\d+"):
        tracer_of(habit).trace()


@pytest.mark.parametrize(
    ("habit", "cause"),
    [("freezes", r"requires_grad of layer\.bias"), ("changes a callable", r"Flagged\.act carries state")],
)
def test_what_a_pass_does_not_restore_is_state(habit, cause):
    with pytest.raises(Uncapturable, match=rf"{cause}.*test_python_state\.py:\d+"):
        tracer_of(habit).trace()


def test_layer_drop_is_a_branch_only_at_a_rate_above_zero():
    assert not any("tanh" in op.name for op in tracer_of(0.0).trace().ops)
    with pytest.raises(Uncapturable, match="control flow depends on the values"):
        tracer_of(0.1).trace()


def test_an_assignment_to_data_is_not_lost():
    with pytest.raises(Uncapturable, match=r"assigns to a tensor's data at test_python_state\.py:\d+"):
        tracer_of("assigns data").trace()
