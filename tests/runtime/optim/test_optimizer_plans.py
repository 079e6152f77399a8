"""Which plans an optimizer allows, and that it does the same under them as in a plain loop."""

from itertools import cycle, islice

import pytest
import torch
from torch import optim
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autostage.api.errors import UserError
from autostage.api.resources.job import Output
from autostage.runtime.optim.divisibility import inspect_optimizer
from autostage.runtime.optim.plateau import PlateauStepper
from tests.runtime import harness
from tests.runtime.harness import check, job
from tests.runtime.jobs import optimizers as parts

ANY, STAGES, WHOLE = "any plan", "whole weights", "one stage"


def sgd(named):
    return optim.SGD(named, lr=0.1)


def hooked(named, hook=parts.clip):
    optimizer = sgd(named)
    optimizer.register_step_pre_hook(hook)
    return optimizer


def patched(named):
    optimizer = sgd(named)
    step = optimizer.step
    optimizer.step = lambda: (parts.clip(optimizer), step())
    return optimizer


def rates_by(measure):
    return lambda named: optim.SGD([{"params": [w], "lr": measure(w, dict(named))} for _, w in named])


def verdict(optimizer, scheduler=None, model=None):
    training = parts.training(optimizer, scheduler)
    facts = inspect_optimizer(training, job("unused:job").spec, model or parts.network())
    assert facts.whole_weights_reason or not facts.one_stage_reason
    return WHOLE if facts.one_stage_reason else STAGES if facts.whole_weights_reason else ANY


CASES = {
    "AdamW": (optim.AdamW, lambda optimizer: LambdaLR(optimizer, lambda step: 1 / (1 + step)), ANY),
    "a subclass that sets defaults": (parts.Presets, None, ANY),
    "a scheduler of one's own": (sgd, parts.WarmUp, ANY),
    "rates by width": (parts.by_width, None, ANY),
    "Adafactor": (optim.Adafactor, None, STAGES),
    "Muon": (lambda named: optim.Muon([w for _, w in named if w.ndim == 2]), None, STAGES),
    "Lion": (parts.Lion, parts.WarmUp, STAGES),
    "rates by own values": (rates_by(lambda w, _: w.norm().item()), None, STAGES),
    "rates by another's values": (rates_by(lambda _, named: named["0.bias"].norm().item()), None, WHOLE),
    "a hook": (hooked, None, WHOLE),
    "a hook that logs": (
        lambda named: hooked(named, lambda o, *_: print(o.param_groups[0]["lr"])),
        None,
        ANY,
    ),
    "a patched step": (patched, None, WHOLE),
    "clips from step 3": (lambda named: parts.ClipsWhen(named, lambda n: n >= 3), None, WHOLE),
    "clips after a warm-up": (lambda named: parts.ClipsWhen(named, lambda n: n > 5000), None, WHOLE),
    "clips now and then": (lambda named: parts.ClipsWhen(named, lambda n: n % 777 == 0), None, WHOLE),
    "clips only spikes": (lambda named: parts.ClipsWhen(named, bool, limit=5000), None, WHOLE),
    "draws noise": (parts.Noisy, None, WHOLE),
    "cannot be tried": (parts.NeedsGpu, None, WHOLE),
    "wraps another": (parts.Lookahead, None, STAGES),
    "keeps a list of tensors": (lambda named: parts.Lookahead(named, list), None, WHOLE),
    "L-BFGS": (optim.LBFGS, None, WHOLE),
    "a scheduler that reads gradients": (sgd, parts.by_gradient_norm, WHOLE),
}


@pytest.mark.parametrize("case", CASES)
def test_an_optimizer_is_divided_only_as_far_as_is_shown_safe(case):
    optimizer, scheduler, expected = CASES[case]
    assert verdict(optimizer, scheduler) == expected


def test_a_global_hook_counts_and_is_not_run():
    calls = []
    with register_optimizer_step_pre_hook(lambda built, *_: calls.append(parts.weights_of(built))):
        assert verdict(sgd) == WHOLE
    assert not calls


def test_a_hook_that_anneals_the_loss_keeps_the_model_whole():
    shared = {"weight": 1.0}

    def anneal(*_):
        shared["weight"] *= 0.9

    training = parts.training(lambda named: hooked(named, anneal))
    training.loss = lambda model, batch: shared["weight"] * model(batch[0]).mean()
    assert "the loss reads" in inspect_optimizer(training, job("u:j").spec, parts.network()).one_stage_reason


def test_a_closure_over_the_model_counts():
    model = parts.network()
    assert verdict(lambda named: parts.ClipsWhen(named, lambda _: not model.training), model=model) == WHOLE
    assert verdict(sgd, lambda built: LambdaLR(built, lambda _: len(model)), model) == WHOLE
    assert verdict(lambda _: sgd(model.parameters()), model=model) == ANY


def test_a_scheduler_that_anneals_the_loss_keeps_the_model_whole():
    shared = {"weight": 1.0, "steps": 100}

    def reason(factor):
        training = parts.training(sgd, lambda built: LambdaLR(built, factor))
        training.loss = lambda model, batch: shared["weight"] * model(batch[0]).mean()
        return inspect_optimizer(training, job("unused:job").spec, parts.network()).one_stage_reason

    assert reason(lambda step: 1 - step / shared["steps"]) is None
    assert "that the loss reads" in reason(lambda step: shared.update(weight=0.5 if step > 50 else 1.0) or 1)
    assert shared["weight"] == 1


def test_the_factory_sees_whole_shapes_under_tensor_parallelism(tmp_path):
    check(job("optimizers:rates_by_width", training={"steps": 5}, tensor=2), tmp_path)


@pytest.mark.slow
def test_and_under_sharding_too(tmp_path):
    check(job("optimizers:rates_by_width", tensor=2, replicas=2, sharded=True), tmp_path)


def test_hooks_reach_the_model_that_is_trained(tmp_path):
    with pytest.raises(UserError, match="step hook `clip`"):
        harness.plan_of(job("optimizers:averaged", stages=2))
    check(job("optimizers:averaged", training={"steps": 5}, replicas=2), tmp_path)


@pytest.mark.slow
def test_noise_in_the_update_does_not_depend_on_the_replicas(tmp_path):
    one, two = (harness.train(job("optimizers:noisy", replicas=n), tmp_path / str(n)) for n in (1, 2))
    torch.testing.assert_close(two.weights, one.weights)


@pytest.mark.parametrize(
    ("listed", "pins"), [(False, {"stages": 2}), pytest.param(True, {"replicas": 2}, marks=pytest.mark.slow)]
)
def test_a_resume_restores_state_wherever_the_optimizer_keeps_it(listed, pins, tmp_path):
    for steps in (2, 5):
        check(job("optimizers:lookahead", {"listed": listed}, training={"steps": steps}, **pins), tmp_path)


def test_state_that_cannot_be_saved_is_refused_before_it_costs_a_run(tmp_path):
    assignment, words = job("optimizers:keeps_functions", training={"steps": 50}), "decay cannot be saved"
    kept = assignment.spec.model_copy(update={"output": Output(claim_name="runs")})
    with pytest.raises(UserError, match=words):
        inspect_optimizer(parts.keeps_functions(), kept, parts.network())
    with pytest.raises(UserError, match=words):
        harness.train(assignment, tmp_path)
    assert len(harness.read_metrics(tmp_path)) <= 1


def plain_loop(assignment, step):
    training = harness.training_of(assignment)
    torch.manual_seed(0)
    model = training.model()
    initial = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = training.optimizer(list(model.named_parameters()))
    scheduler = training.scheduler(optimizer) if training.scheduler else None
    losses = []
    for batch in islice(
        cycle(torch.utils.data.DataLoader(training.dataset, 8)), assignment.spec.training.steps
    ):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := training.loss(model, batch)).backward()
            return loss

        losses.append(optimizer.step(closure).item())
        step(scheduler, losses)
    return harness.Result(losses, model.state_dict(), initial)


def test_lbfgs_evaluates_the_loss_again_on_every_replica(tmp_path):
    for steps in (2, 5):
        assignment = job("optimizers:lbfgs", training={"steps": steps}, replicas=2)
        actual = harness.train(assignment, tmp_path)
    harness.assert_matches(actual, plain_loop(assignment, lambda *_: None))


def test_a_plateau_is_judged_by_epochs_also_across_a_resume(tmp_path):
    def by_epoch(scheduler, losses):
        if len(losses) % 2 == 0:
            scheduler.step(sum(losses[-2:]) / 2)

    for steps in (3, 8):
        assignment = job("optimizers:plateau", training={"steps": steps})
        actual = harness.train(assignment, tmp_path)
    harness.assert_matches(actual, plain_loop(assignment, by_epoch))


@pytest.mark.slow
def test_with_an_evaluation_set_a_plateau_has_each_epoch_evaluated(tmp_path):
    for steps in (3, 4, 7):
        assignment = job("optimizers:plateau", {"evaluates": True}, training={"steps": steps}, stages=2)
        actual = harness.train(assignment, tmp_path)
    evaluated = {record["step"] for record in harness.read_metrics(tmp_path) if "eval_loss" in record}
    assert evaluated >= {2, 4, 6, 7} and 5 not in evaluated
    expected = plain_loop(assignment, lambda scheduler, losses: len(losses) % 2 or scheduler.step(1.0))
    harness.assert_matches(actual, expected)


def plateau_of(settings, mode="min", **fields):
    training = parts.training(sgd)
    vars(training).update(fields)
    scheduler = ReduceLROnPlateau(sgd(parts.network().parameters()), mode)
    return PlateauStepper.of(scheduler, training, job("unused:job", training=settings).spec.training)


@pytest.mark.parametrize(("every", "counted"), [(4, [4, 8, 12]), (None, [5, 10])])
def test_a_plateau_takes_only_the_regular_evaluations(every, counted):
    plateau, seen = plateau_of({"steps": 13, "evalEverySteps": every}, eval_dataset=[1]), []
    plateau.scheduler.step = seen.append
    for step in range(1, 14):
        plateau.after_step(step, -1.0)
        plateau.after_evaluation(step, step)
    assert seen == counted


@pytest.mark.parametrize(
    ("settings", "fields", "words"),
    [
        ({"steps": 4}, {}, "do not finish one epoch"),
        ({"steps": 9}, {"dataset": type("Endless", (), {"__iter__": lambda _: cycle([1])})()}, "no length"),
        ({"steps": 9}, {"mode": "max"}, "training loss to rise"),
        ({"steps": 9, "evalEverySteps": 10}, {"eval_dataset": [1]}, "above the 9 steps"),
    ],
)
def test_a_plateau_that_could_never_act_is_refused(settings, fields, words):
    with pytest.raises(UserError, match=words):
        plateau_of(settings, **fields)


@pytest.mark.parametrize(
    ("attention", "device"),
    [
        (True, "cpu"),
        pytest.param(False, "cpu", marks=pytest.mark.slow),
        pytest.param(False, "gpu", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
def test_tensor_shards_drop_units_of_their_own_also_when_recomputed(attention, device, tmp_path):
    def weights(recompute):
        assignment = job(
            "optimizers:dropped_units", {"attention": attention}, device=device, tensor=2, recompute=recompute
        )
        return harness.train(assignment, tmp_path / str(recompute)).weights

    kept = weights(False)
    assert not torch.allclose(*kept["up.weight"].chunk(2), atol=1e-5)
    torch.testing.assert_close(weights(True), kept)
