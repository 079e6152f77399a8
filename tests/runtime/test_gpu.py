"""Every kind of plan on CUDA and NCCL, against plain PyTorch on the same kind of device."""

import random

import pytest
import torch

from autostage.runtime.capture.dataflow import Dataflow
from autostage.runtime.capture.export import Tracer
from autostage.runtime.capture.trace import training_layout
from autostage.runtime.masked_means import reciprocal
from autostage.runtime.model.hollow import build_whole
from autostage.runtime.model.weights import state_tensors
from autostage.runtime.parallel.chunk import Chunk, Shape
from autostage.runtime.parallel.label_counts import LabelCounter
from autostage.runtime.parallel.wiring import Wiring
from tests.runtime import harness, language_models, zoo
from tests.runtime.branched_plans import random_plan
from tests.runtime.harness import job
from tests.runtime.test_gradient_exchange import WIDE, spread

TIED = "language_models:language_model"
STEPS = 5


def two_chunks(family, device):
    """Runs a model cut in the middle, in this process. Returns its loss and what the plain model needs."""
    assignment = job(f"zoo:{family}")
    training = harness.training_of(assignment)
    model, layout = build_whole(training.model, 0), training_layout(training, assignment.spec)
    program = Tracer(training, model, layout, "fp32").trace()
    dataflow, batch = Dataflow(program), layout.samples.collate(training.dataset[:4])
    values = program.sizes.values_of(batch, set())
    scales = reciprocal(LabelCounter(dataflow)(batch, values)).to(device, torch.float32)
    live, cut = (*batch.to(device).tensors, scales), dataflow.legal_cuts[len(dataflow.legal_cuts) // 2]
    model.to(device)
    wiring = Wiring(dataflow, [0, cut, len(program.ops)], branched=False)
    for index in range(2):
        chunk = Chunk(wiring, index, device, "fp32")
        chunk.bind(state_tensors(model))
        live = chunk(*live, shape=Shape(values))
    return live[0], model, training


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_chunk_traced_on_the_cpu_makes_its_tensors_on_another_device(family):
    assert two_chunks(family, torch.device("meta"))[0].is_meta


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
@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("family", zoo.FAMILIES)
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
