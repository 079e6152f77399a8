"""Every kind of plan on CUDA and NCCL, against plain PyTorch on the same kind of device."""

import random
from itertools import product

import pytest

from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs import language_models, zoo
from tests.runtime.parallel.branched_plans import random_plan
from tests.runtime.parallel.test_gradient_exchange import WIDE, spread

TIED = "language_models:language_model"
STEPS = 5


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def gpu_job(entrypoint, params=None, training=None, **pins):
    settings = {"steps": STEPS, "maxGradNorm": 0.3} | (training or {})
    return job(entrypoint, params, training=settings, device="gpu", **pins)


def assert_frugal(events):
    """No step waits for the device more than twice, and no rank takes memory on another's GPU."""
    if events is None:
        return
    for (rank, step), count in events.syncs().items():
        if 1 < step < STEPS:  # In the second, DDP rebuilds its buckets.
            assert count <= 2, [(e.name, e.caller) for e in events.where(kind="sync", rank=rank, step=step)]
    # A rank opens its own context before it has joined the others.
    assert not [event for event in events.where(kind="context") if event.rank is not None]


def plain_evaluation(params, weights):
    training = language_models.language_model(**params)
    model = training.model().eval()
    model.load_state_dict(weights, strict=False)
    return harness.plain_loss(training, model, training.eval_dataset).item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pins",
    [
        {"microbatches": 2},
        {"replicas": 2, "sharded": False, "microbatches": 2},
        {"replicas": 2, "sharded": True, "microbatches": 2},
        {"tensor": 2},
        {"stages": 2, "schedule": "interleaved"},
        {"stages": 2, "replicas": 2, "sharded": True, "schedule": "1f1b"},
        {"stages": 2, "schedule": "zero-bubble"},
        slow({"stages": 2, "schedule": "gpipe"}),
        slow({"stages": 3, "schedule": "1f1b", "recompute": True}),
        slow({"stages": 2, "replicas": 2, "sharded": False, "schedule": "zero-bubble"}),
        slow({"stages": 2, "replicas": 2, "sharded": True, "schedule": "gpipe"}),
        slow({"stages": 2, "tensor": 2}),
        slow({"replicas": 2, "tensor": 2}),
    ],
    ids=str,
)
@pytest.mark.quick_cases(5)
def test_training_and_evaluation_with_tied_weights(pins, tmp_path):
    params = {"evaluate": True}
    actual, expected = harness.check(gpu_job(TIED, params, **pins), tmp_path)
    evaluated = harness.read_metrics(tmp_path)[-1]["eval_loss"]
    assert evaluated == pytest.approx(plain_evaluation(params, expected.weights), rel=harness.TOLERANCE)
    assert_frugal(actual.events)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"replicas": 2, "sharded": True}, {"stages": 2}),
        slow({}, {}),
        slow({"stages": 2}, {"tensor": 2}),
        slow({"tensor": 2}, {"replicas": 2, "sharded": True}),
        slow({"stages": 2, "replicas": 2, "sharded": True}, {"replicas": 2, "sharded": False}),
    ],
    ids=str,
)
def test_resuming(before, after, tmp_path):
    harness.train(gpu_job(TIED, {"evaluate": True}, {"steps": 2}, **before), tmp_path)
    harness.check(gpu_job(TIED, {"evaluate": True}, **after), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("two_towers", {"stages": 2}),
        slow("inception", {"stages": 3, "schedule": "zero-bubble"}),
        slow("unet", {"stages": 2, "replicas": 2}),
    ],
    ids=str,
)
def test_branched_plans(family, pins, tmp_path):
    assignment = gpu_job(f"zoo:{family}", microbatches=2, **pins)
    plan = random_plan(harness.graph_of(assignment), assignment.spec, random.Random(0), chunks=12)
    actual, _ = harness.check(assignment, tmp_path, plan)
    assert_frugal(actual.events)


def train_with_exchange(method, replicas, output, **training):
    pins = {"replicas": replicas, "sharded": False, "gradientExchange": method, "bucketMib": 1}
    assignment = gpu_job(WIDE, training=training, **pins)
    plan = harness.plan_of(assignment)
    if method == "hierarchical":  # The planner gives one machine no tier.
        plan = spread(plan, tiers=[[replica // 2 for replica in range(replicas)]])
    assert plan.exchange.method == method
    return harness.train(assignment, output, plan), harness.plain(assignment)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "replicas"),
    [("hierarchical", 4), ("aggregator", 2), slow("ring", 4), slow("hierarchical", 2), slow("aggregator", 4)],
)
def test_exchanges(method, replicas, tmp_path):
    actual, expected = train_with_exchange(method, replicas, tmp_path)
    harness.assert_matches(actual, expected)
    if method != "aggregator":  # whose thread waits for each copy to the host
        assert_frugal(actual.events)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("compression", "method", "least", "most"),
    [
        ("bf16", "ring", 1e-4, 1e-2),
        ("powersgd", "ring", 1e-3, 0.2),
        slow("bf16", "hierarchical", 1e-4, 1e-2),
        slow("bf16", "aggregator", 1e-4, 1e-2),
    ],
)
def test_compression_changes_the_updates_a_little(compression, method, least, most, tmp_path):
    rank = {"compressionRank": 1} if compression == "powersgd" else {}
    actual, expected = train_with_exchange(method, 2, tmp_path, gradientCompression=compression, **rank)
    assert least < harness.update_error(actual, expected) < most


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "stages"),
    [case if case == ("mixtral", 2) else slow(*case) for case in product(zoo.FAMILIES, [1, 2])],
)
def test_model_families(family, stages, tmp_path):
    harness.check(gpu_job(f"zoo:{family}", stages=stages, microbatches=2), tmp_path)


def _halve_one_gradient(model):
    model.blocks[0].out.weight.grad /= 2


@pytest.mark.gpu
def test_the_comparison_fails_on_a_planted_fault():
    assignment = gpu_job(TIED)
    with pytest.raises(AssertionError):
        harness.assert_matches(
            harness.plain(assignment, spoil=_halve_one_gradient), harness.plain(assignment)
        )
