"""`autostage verify` passes a faithful run, and fails on faults planted in the runtime."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from autostage.runtime import Training
from autostage.runtime.verification import check
from autostage.runtime.verification.fixed_noise import FixedNoise
from tests.runtime import harness
from tests.runtime.jobs import zoo
from tests.runtime.jobs.regressions import WIDTH, pairs


class Noisy(nn.Module):
    """A frozen norm, dropout, noise, and a bias whose gradient is nothing but rounding errors."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.dropout = nn.BatchNorm1d(WIDTH).eval(), nn.Dropout(0.5)
        self.shift = nn.Parameter(torch.zeros(WIDTH, 1))

    def forward(self, x, y):
        x = self.dropout(self.norm(self.first(x)).tanh())
        x = self.last(x + 0.1 * torch.randn_like(x))
        return F.mse_loss((x[:, None] + self.shift).softmax(-1).sum(1), y)


def noisy(adam=False, fault=None, weights=None):
    """A `fault` strikes on the ranks only."""

    def strikes(kind):
        return fault == kind and dist.is_initialized()

    def model():
        return Noisy().train() if strikes("modes") else Noisy()

    def optimizer(named):
        built = torch.optim.AdamW(named, lr=1e-3) if adam else torch.optim.SGD(named, lr=0.1, momentum=0.9)
        if strikes("state"):
            built.register_step_post_hook(lambda *_: built.state.clear())
        return built

    def loss(net, batch):
        value = net(*batch)
        if strikes("buffers"):
            net.norm.num_batches_tracked += 1
        return 2 * value - value.detach() if strikes("gradients") else value

    def scheduler(built):
        return torch.optim.lr_scheduler.StepLR(built, 3, 1.0 if strikes("scheduler") else 0.9)

    return Training(model, pairs(), optimizer, loss, scheduler=scheduler, weights=weights)


def adam_gpt2():
    return replace(zoo.gpt2(), optimizer=partial(torch.optim.AdamW, lr=1e-3))


def hiera(fault=0.0):
    """Its two stages and the plain loop take different sides of a near tie."""
    from benchmarks.architectures import jobs  # It imports transformers, which the other jobs do without.

    training = jobs.job("image/hiera", keeps_widths=False, lr=0.0022133481611622944)
    optimizer = training.optimizer

    def mistuned(named):
        built = optimizer(named)
        built.param_groups[0]["momentum"] += fault * dist.is_initialized()
        return built

    return replace(training, optimizer=mistuned)


def verify(entrypoint="noisy", params=None, training=None, **pins):
    settings = {"steps": 100, "shuffle": True, **(training or {})}
    job = check.verified_job(
        harness.job(f"tests.runtime.verification.test_verify:{entrypoint}", params, training=settings, **pins)
    )
    return check.verify(job, harness.plan_of(job), lambda _: None)


def failing(comparison):
    return {kind for kind, found in comparison.differences.items() if found.unexplained > check.TOLERANCE}


def test_a_faithful_run_matches_in_spite_of_noise_and_adam(tmp_path):
    torch.manual_seed(3)
    save_file(Noisy().state_dict(), tmp_path / "start.safetensors")
    params = {"adam": True, "weights": str(tmp_path / "start.safetensors")}
    comparison = verify("noisy", params, {"maxGradNorm": 0.1}, replicas=2)
    assert comparison.matches and not comparison.draws_noise
    assert len(comparison.plain_losses) == 5
    assert comparison.differences["Updates"].error > check.TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_transformer_under_adam_matches_on_two_stages(device):
    assert verify("adam_gpt2", stages=2, device=device).matches


@pytest.mark.slow
@pytest.mark.parametrize("fault", [0.0, 0.001])
def test_a_near_tie_is_no_fault_and_hides_no_smaller_one(fault):
    settings = {"shuffle": False, "globalBatchSize": 8}
    comparison = verify("hiera", {"fault": fault}, settings, stages=2, microbatches=2)
    assert comparison.matches == (not fault)


@pytest.mark.slow
def test_groups_are_accumulated():
    assert verify(training={"microBatchSize": 2}, replicas=2).matches


@pytest.mark.parametrize(
    ("fault", "adam", "found_in"),
    [
        ("scheduler", True, "Updates"),
        pytest.param("state", True, "Updates", marks=pytest.mark.slow),
        pytest.param("gradients", True, "Gradients", marks=pytest.mark.slow),
        pytest.param("modes", False, "Losses", marks=pytest.mark.slow),
        pytest.param("buffers", False, "Buffers", marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_found(fault, adam, found_in):
    comparison = verify(params={"fault": fault, "adam": adam})
    assert not comparison.matches
    assert found_in in failing(comparison)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(x.shape),
        lambda x: torch.randn(*x.shape, generator=torch.default_generator),
        lambda x: torch.randint(3, 9, x.shape),
        lambda x: torch.randint(9, size=(len(x),)),
        lambda x: torch.randint_like(x, 5),
        lambda x: torch.bernoulli(x),
        lambda x: x.clone().bernoulli_(0.3),
        lambda x: x.clone().uniform_(-1, 1),
        lambda x: x.clone().normal_(std=2),
        lambda x: torch.distributions.Normal(x, 1.0).rsample(),
    ],
)
def test_fixed_noise_is_the_same_for_any_part_of_a_batch(draw):
    x = torch.full((4, 6), 0.5)
    real, state = draw(x), torch.get_rng_state()
    with FixedNoise():
        whole, part = draw(x), draw(x[2:])
    assert (whole.shape, whole.dtype) == (real.shape, real.dtype)
    assert whole[2:].equal(part) and torch.get_rng_state().equal(state)
