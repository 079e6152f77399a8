"""Offloaded state gives the optimizer's own updates, and a GPU holds only two batches of it."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR

from autostage.api.errors import UserError
from autostage.runtime.optim.divisibility import inspect_optimizer
from autostage.runtime.optim.factory import build_optimizer
from autostage.runtime.optim.offload.host_memory import HostTensors
from autostage.runtime.optim.offload.stepping import OffloadedOptimizer
from autostage.runtime.optim.offload.streaming import StateStreams
from tests import gpus
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs import optimizers as parts
from tests.stand_in import events

slow = pytest.mark.slow
OPTIMIZERS = {
    "AdamW": lambda named: optim.AdamW(named, amsgrad=True),
    "fused AdamW": lambda named: optim.AdamW(named, fused=True),
    "groups": lambda named: optim.NAdam([{"params": [w], "lr": 0.1 / (1 + w.ndim)} for _, w in named]),
    "momentum": lambda named: optim.SGD(named, lr=0.1, momentum=0.9),
    "Adagrad": lambda named: optim.Adagrad(named, initial_accumulator_value=0.1, lr_decay=0.1),
    "Rprop": optim.Rprop,
    "ASGD": optim.ASGD,
    "Adafactor": optim.Adafactor,
}


def offloaded(factory, weights, batch_bytes):
    device, training = torch.device("cuda", 0), SimpleNamespace(optimizer=factory, scheduler=None)
    optimizer = build_optimizer(training, weights, weights, offload=True).optimizer
    return optimizer, OffloadedOptimizer(optimizer, HostTensors(device), StateStreams(device, batch_bytes))


def on_gpu(*shapes):
    torch.manual_seed(0)
    return {f"w{index}": nn.Parameter(torch.randn(shape).cuda()) for index, shape in enumerate(shapes)}


@gpus.in_process
def test_each_optimizer_gives_its_own_updates_and_calls_its_hooks_once():
    shapes = [(200, 100), (7,), (), (3, 5), (0, 4), (6, 3, 2, 2), (33, 65)]
    for name, factory in {**OPTIMIZERS, "Lion": parts.Lion}.items():
        kept = [shape for shape in shapes if name != "Adafactor" or 0 not in shape]
        ours, theirs, calls = on_gpu(*kept), on_gpu(*kept), []
        (optimizer, stepper), plain = offloaded(factory, ours, 2**13), factory(list(theirs.items()))
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("after"))
        scheduler = StepLR(plain, 1, 0.5)
        for step in range(4):
            for key, weight in theirs.items():
                is_unused = key == "w1" and step in (0, 2) and name != "Lion"
                weight.grad = None if is_unused else torch.randn_like(weight)
                ours[key].grad = None if is_unused else weight.grad.clone()
            stepper.step()
            plain.step()
            scheduler.step()
            for group, scheduled in zip(optimizer.param_groups, plain.param_groups, strict=True):
                group["lr"] = scheduled["lr"]
        torch.cuda.synchronize()
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7, msg=name)
        assert calls == ["before", "after"] * 4
        for key, weight in ours.items():
            state = optimizer.state[weight]
            torch.testing.assert_close(state, plain.state[theirs[key]], check_device=False)
            assert all(value.is_pinned() for value in state.values() if value.ndim and value.numel()), name


@gpus.in_process
def test_a_gpu_holds_two_batches_of_state_from_the_start():
    batch_bytes = 2**18
    for name, copies in (("fused AdamW", 2 * 2), ("Adagrad", 2 + 2)):
        weights = on_gpu((1000, 600), *[(100, 100)] * 40)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        _, stepper = offloaded(OPTIMIZERS[name], weights, batch_bytes)
        assert torch.cuda.max_memory_allocated() - before <= weights["w0"].nbytes + 40 * 40_500
        for weight in weights.values():
            weight.grad = torch.ones_like(weight)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        stepper.step()
        with events.recording() as seen:
            stepper.step()
        assert len(seen.where(kind="sync")) == (torch.version.cuda is None)  # Only the stand-in counts them.
        assert torch.cuda.max_memory_allocated() - before < 1.1 * copies * batch_bytes, name


@gpus.in_process
def test_a_hook_may_change_or_replace_the_state():
    def reset(optimizer, *_):
        for weight, state in optimizer.state.items():
            state["exp_avg"] = torch.zeros_like(state["exp_avg"])
            state["exp_avg_sq"].mul_(4)
            state["max_exp_avg_sq"] = torch.zeros_like(weight)

    ours, theirs = (on_gpu((200, 100), (7,)) for _ in range(2))
    optimizer, stepper = offloaded(OPTIMIZERS["AdamW"], ours, 2**13)
    plain = OPTIMIZERS["AdamW"](list(theirs.items()))
    for each in (optimizer, plain):
        each.register_step_post_hook(reset)
    for _ in range(3):
        for key, weight in theirs.items():
            weight.grad = ours[key].grad = torch.randn_like(weight)
        stepper.step()
        plain.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)


def test_host_memory_that_cannot_be_had_names_the_remedy():
    with pytest.raises(UserError, match=r"could not be pinned .* parallelism\.offload"):
        HostTensors(torch.device("cuda", 0)).reserve("state", torch.empty(2**58, device="meta"))


class CountsCalls(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["lr"] = 0.1 / self.calls
        super().step()


class KeepsLists(optim.SGD):
    def step(self):
        for weight in parts.weights_of(self):
            self.state[weight]["last"] = [weight.grad.clone()]
        super().step()


class FillsAtOnce(optim.SGD):
    def __init__(self, params):
        super().__init__(params)
        for weight in parts.weights_of(self):
            self.state[weight]["sum"] = torch.zeros(weight.shape)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (optim.AdamW, None),
        (optim.Adagrad, None),
        (optim.Adafactor, None),
        (parts.Lion, None),
        (CountsCalls, "another result"),
        (KeepsLists, "in a list"),
        (FillsAtOnce, "whole state"),
        (optim.LBFGS, "evaluates the loss again"),
        (parts.Noisy, "random numbers"),
        (parts.Lookahead, "a few weights at a time"),
    ],
)
def test_only_an_optimizer_that_may_be_stepped_in_parts_is_offloaded(factory, cause):
    spec = job("unused:job").spec.model_copy(deep=True)
    spec.devices.type = "gpu"
    reason = inspect_optimizer(parts.training(factory), spec, nn.Linear(200, 100)).offload_reason
    assert cause in reason if cause else reason is None


def small_batches(inner, params=None, batch_bytes=4096, device="gpu", training=None, **pins):
    params = {"inner": inner, "params": params, "batch_bytes": batch_bytes}
    return job("offloaded:in_small_batches", params, training=training or {"steps": 5}, device=device, **pins)


@pytest.mark.gpu
def test_a_pin_on_another_optimizer_is_refused():
    with pytest.raises(UserError, match=r"parallelism\.offload .* LBFGS evaluates the loss again"):
        harness.plan_of(job("optimizers:lbfgs", device="gpu", offload=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("inner", "pins"),
    [
        ("offloaded:adagrad", {"replicas": 2, "sharded": True}),
        ("zoo:llama", {"stages": 2, "replicas": 2, "sharded": True, "microbatches": 2}),
        ("zoo:gpt2", {"tensor": 2}),
    ],
    ids=str,
)
@slow
def test_plans_with_offload_match_plain_pytorch(inner, pins, tmp_path):
    assignment = small_batches(inner, None, 4096 if "zoo" in inner else 128, offload=True, **pins)
    plan = harness.plan_of(assignment)
    assert plan.offload
    harness.check(assignment, tmp_path, plan)


@pytest.mark.gpu
@pytest.mark.parametrize("pins", [{}, {"replicas": 2, "sharded": True}, {"replicas": 2}], ids=str)
@pytest.mark.quick_cases(1)
def test_checkpoints_and_the_average_move_between_plans_with_and_without_it(pins, tmp_path):
    def until(steps, **pins):
        return small_batches("offloaded:adam", None, 128, training={"steps": steps, "emaDecay": 0.5}, **pins)

    harness.train(until(2, offload=True, **pins), tmp_path / "moved")
    harness.train(until(4), tmp_path / "moved")
    actual = harness.train(until(6, offload=True, **pins), tmp_path / "moved")
    harness.assert_matches(actual, harness.plain(until(6)))
    steps = [harness.plain(until(steps, device="cpu")).weights for steps in range(1, 7)]
    (file,) = (tmp_path / "moved" / "model-ema").glob("*.safetensors")
    for name, average in load_file(file).items():
        expected = steps[0][name]
        for weights in steps[1:]:
            expected = (expected + weights[name]) / 2
        torch.testing.assert_close(average, expected, rtol=1e-4, atol=1e-6)


@slow
def test_on_cpus_the_pin_changes_nothing(tmp_path):
    harness.check(job("optimizers:lookahead", offload=True), tmp_path)
