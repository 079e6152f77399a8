"""Plans that divide a sample's tokens train to plain PyTorch's weights, and log its values."""

import pytest
import torch

from tests.runtime import harness
from tests.runtime.harness import job

pytestmark = pytest.mark.usefixtures("shared_trace")
slow = pytest.mark.slow
RING, HEADS = {"contextExchange": "ring"}, {"contextExchange": "all-to-all"}
SEQUENCE = {"tensor": 2, "sequence": True}
MODELS = {
    "written": ("written", {"data": "ragged"}, {}),
    "habits": ("written", {"habits": ["stock", "written", "window", "mixing"]}, {}),
    "scatter": ("written", {"habits": ["scatter", "custom op"]}, {}),
    "bias": ("written", {"habits": ["bias"]}, {"fuse": True}),
    "llama": ("language_model", {"family": "llama", "data": "left-padded"}, {"fuse": True}),
    "unpadded": ("language_model", {"family": "llama", "length": 16}, {"fuse": True}),
    "sinks": ("language_model", {"family": "gpt_oss", "head_dim": 8, "num_local_experts": 4}, {}),
    "packed": (
        "language_model",
        {"family": "mistral", "data": "packed", "sliding_window": 4, "use_cache": False},
        {},
    ),
    "gpt2": ("language_model", {"family": "gpt2"}, {"maxGradNorm": 0.5}),
    "mixtral": ("language_model", {"family": "mixtral", "data": "ragged"}, {}),
    "qwen3": ("language_model", {"family": "qwen3_moe"}, {"fuse": True}),
}


def job_of(model, device="cpu", training=None, **pins):
    name, params, settings = MODELS[model]
    training = {"steps": 5, **settings, **(training or {})}
    return job(f"long_contexts:{name}", params, training=training, device=device, **pins)


def case(model, *pins, marks=slow, **more):
    merged = {key: value for each in (*pins, more) for key, value in each.items()}
    return pytest.param(
        model, merged, marks=marks, id="-".join([model, *(f"{k}={v}" for k, v in merged.items())])
    )


@pytest.mark.parametrize(
    ("model", "pins"),
    [
        case("written", HEADS, SEQUENCE, context=2, marks=()),
        case("written", SEQUENCE, stages=2, microbatches=8, schedule="zero-bubble"),
        case("habits", RING, SEQUENCE, context=2),
        case("habits", HEADS, context=2, stages=2, recompute=True),
        case("scatter", RING, context=2),
        case("bias", HEADS, context=2),
        case("llama", HEADS, context=4),
        case("llama", RING, SEQUENCE, context=2, sharded=True, recompute=True),
        case("packed", RING, context=2, stages=2, microbatches=2),
        case("gpt2", SEQUENCE, replicas=2, microbatches=4),
        case("gpt2", RING, context=2, tensor=2, sequence=False),
        case("mixtral", RING, context=2, replicas=2),
        case("qwen3", HEADS, SEQUENCE, context=2, expert=2),
        case("sinks", RING, context=2),
    ],
)
def test_divided_tokens_match_plain_pytorch(model, pins, tmp_path):
    harness.check(job_of(model, **pins), tmp_path)


@pytest.mark.parametrize(
    "pins",
    [{**RING, "context": 3}, pytest.param({**SEQUENCE, "context": 2, "stages": 2}, marks=slow)],
    ids=str,
)
def test_named_values_and_evaluation_are_those_of_all_tokens(pins, tmp_path):
    assignment = job("long_contexts:written", {"data": "ragged", "logs": True}, training={"steps": 5}, **pins)
    expected, training = harness.plain(job_of("written")), harness.training_of(assignment)
    harness.assert_matches(harness.train(assignment, tmp_path), expected)
    first, *_, last = harness.read_metrics(tmp_path)
    for name, value in harness.plain_loss(training, training.model(), training.dataset[:8]).items():
        assert first[name] == pytest.approx(value.item(), rel=1e-4)
    for name, value in harness.plain_loss(training, expected.model, training.eval_dataset).items():
        assert last[f"eval_{name}"] == pytest.approx(value.item(), rel=1e-4)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "pins"),
    [("llama", {**RING, **SEQUENCE, "context": 2}), ("unpadded", {**HEADS, "context": 2})],
    ids=str,
)
def test_bf16_on_gpus_keeps_a_fused_kernel_and_never_waits_within_a_pass(model, pins, tmp_path):
    assignment = job_of(model, "gpu", {"precision": "bf16"}, **pins)
    actual = harness.train(assignment, tmp_path)
    harness.assert_matches(actual, harness.plain(assignment), tolerance=0.03)
    if actual.events is not None:
        chosen = {event.name for event in actual.events.where(kind="attention", step=2)}
        assert chosen == ({"flash"} if model == "unpadded" else set())  # A ring calls the kernels itself.
        assert len(actual.events.where(kind="sync", rank=0, step=2)) <= 2


@slow
def test_each_rank_drops_its_own_units_and_recomputation_drops_the_same(tmp_path):
    results = {}
    for name, pins in {"kept": {}, "again": {"recompute": True}}.items():
        assignment = job(
            "long_contexts:dropping", training={"steps": 2}, **RING, **SEQUENCE, context=2, **pins
        )
        results[name] = harness.train(assignment, tmp_path / name)
        assert {record["alike"] for record in harness.read_metrics(tmp_path / name)} == {0}
    torch.testing.assert_close(results["again"].weights, results["kept"].weights)


@slow
@pytest.mark.parametrize("pins", [{"tensor": 2}, {**HEADS, **SEQUENCE, "context": 2}], ids=str)
def test_heads_that_are_made_by_unflatten_are_divided(pins, tmp_path):
    params = {"habits": ["unflatten"], "data": "ragged"}
    assignment = job("long_contexts:written", params, training={"steps": 5}, **pins)
    assert "layers.0.qkv.weight" in {
        p.name for p in harness.graph_of(assignment).parameters if p.tensor_sharded
    }
    harness.check(assignment, tmp_path)


@slow
def test_an_adapter_on_frozen_layers_matches_plain_pytorch(tmp_path):
    harness.check(job("language_models:lora", training={"steps": 5}, **RING, **SEQUENCE, context=2), tmp_path)


@slow
def test_a_run_resumes_with_its_tokens_divided_in_another_way(tmp_path):
    harness.train(job_of("written", training={"steps": 2}, **RING, context=2, sharded=True), tmp_path)
    harness.check(job_of("written", **SEQUENCE), tmp_path)


@slow
def test_divided_tokens_compile(tmp_path):
    training = {"steps": 5, "compile": True, "fuse": True}
    params = {"family": "llama", "num_hidden_layers": 1, "length": 16}
    assignment = job("long_contexts:language_model", params, training=training, **RING, **SEQUENCE, context=2)
    assert harness.plan_of(assignment).compiled
    harness.check(assignment, tmp_path)
