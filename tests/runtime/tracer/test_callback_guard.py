"""What `on_metrics` may change, since it runs in one process only."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from autostage.api.errors import UserError
from autostage.runtime import Training
from autostage.runtime.tracer.callback_guard import CallbackGuard

SETTINGS = SimpleNamespace(scale=1.0, best=9.0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.temperature, self.best = nn.Sequential(nn.Dropout(0.1), nn.Linear(2, 2)), 1.0, 9.0

    def forward(self, x):
        return self.layers(x) / self.temperature * SETTINGS.scale


class Curriculum:
    def __init__(self):
        self.level, self.best = 1, 9.0

    def __getitem__(self, index):
        return torch.full([2], float(index % self.level))


def call_back(change, monkeypatch):
    """Calls an `on_metrics` that does `change` to the parts of a job, all of which it can reach."""
    monkeypatch.setitem(globals(), "SETTINGS", SimpleNamespace(scale=1.0, best=9.0))
    job = SimpleNamespace(model=Net(), data=Curriculum(), phase="first", weights=torch.ones(2), log=[])
    job.state, job.terms, job.history = {"beta": 0.5, "best": 9.0}, {"one": 1.0, "two": 2.0}, [1.0]

    def loss(model, batch):
        factor = job.state["beta"] * sum(job.terms.values()) * job.history[-1] * (job.phase == "first")
        return (model(batch) * job.weights).mean() * factor

    def optimizer(named):
        job.sgd = torch.optim.SGD(named, lr=0.1)
        return job.sgd

    def on_metrics(step, values):
        change(job)
        return step == 3

    training = Training(Net, job.data, optimizer, loss, on_metrics=on_metrics)
    CallbackGuard(training, job.model)
    optimizer(list(job.model.named_parameters()))
    return training.on_metrics(3, {})


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda job: job.state.update(beta=1), "beta"),
        (lambda job: job.terms.update(two=1), r"terms\['two'\]"),
        (lambda job: job.history.append(2.0), "history"),
        (lambda job: setattr(job, "phase", "second"), "phase"),
        (lambda job: job.weights.mul_(2), "weights"),
        (lambda job: setattr(SETTINGS, "scale", 2), "scale"),
        (lambda job: setattr(job.model, "temperature", 2), "temperature"),
        (lambda job: setattr(job.model.layers[0], "p", 0.5), "p"),
        (lambda job: job.model.eval(), "training"),
        (lambda job: job.model.requires_grad_(False), "(params|weight|bias)"),
        (lambda job: job.sgd.param_groups[0].update(lr=0.01), "lr"),
        (lambda job: setattr(job.data, "level", 2), "level"),
    ],
)
def test_a_change_to_what_training_reads_is_refused(change, name, monkeypatch):
    with pytest.raises(UserError, match=f"on_metrics changed `{name}`"):
        call_back(change, monkeypatch)


def test_it_may_keep_its_own_state_beside_that(monkeypatch):
    def change(job):
        job.state["best"] = job.model.best = job.data.best = SETTINGS.best = 0.0
        job.log.append(job.model.eval()(job.data[0]))
        job.model.train()

    assert call_back(change, monkeypatch) is True
