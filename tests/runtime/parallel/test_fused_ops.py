"""Jobs with fused ops match plain PyTorch under every kind of plan."""

from dataclasses import replace

import pytest
import torch

from autostage.runtime.training import loss_in
from autostage.runtime.verification.check import verified_job, verify
from tests.runtime import harness
from tests.runtime.harness import job
from tests.runtime.jobs.fusible_models import CLASSES
from tests.runtime.profiling.test_profiling import measure

SLOW, GPU = pytest.mark.slow, pytest.mark.gpu


def loss_only(entrypoint, params, settings):
    """The job without its named values, which the plain loop does not take."""
    training = harness.training_of(job(entrypoint, params, training=settings))
    return replace(training, loss=lambda model, batch: loss_in(training.loss(model, batch)))


def check(entrypoint, params, folder, settings=None, **pins):
    """Compares the weights, and the last evaluation's loss and values. Returns the job's graph."""
    entrypoint, settings = f"fusible_models:{entrypoint}", {"fuse": True, "steps": 5, **(settings or {})}
    assignment = job(entrypoint, params, training=settings, **pins)
    graph, actual = harness.graph_of(assignment), harness.train(assignment, folder)
    assert "head_loss" in {op.kind for op in graph.ops}
    on_cpu = job(entrypoint, params, training=settings)
    expected = harness.plain(on_cpu, training=loss_only(entrypoint, params, settings))
    harness.assert_matches(actual, expected)
    training, logged = harness.training_of(assignment), harness.read_metrics(folder)[-1]
    if training.eval_dataset:
        with torch.no_grad():
            values = harness.plain_loss(training, expected.model.eval(), training.eval_dataset)
        for name, number in values.items() if isinstance(values, dict) else [("loss", values)]:
            assert logged[f"eval_{name}"] == pytest.approx(float(number), rel=1e-4)
    return graph


@pytest.mark.parametrize(
    ("entrypoint", "params", "pins"),
    [
        ("hand_written", {"loss": "accuracy_first", "evaluate": True}, {"stages": 2}),
        pytest.param(
            "hand_written",
            {"loss": "gathered", "ragged": True, "evaluate": True},
            {"replicas": 2, "recompute": True},
            marks=SLOW,
        ),
        pytest.param("transformer", {"lora": True}, {"device": "gpu"}, marks=[SLOW, GPU]),
    ],
    ids=str,
)
def test_a_fused_job_matches_plain_pytorch(entrypoint, params, pins, tmp_path):
    check(entrypoint, params, tmp_path, **pins)


@SLOW
def test_a_fused_job_compiles(tmp_path):
    check("hand_written", {}, tmp_path, {"compile": True})


@SLOW
def test_a_fused_job_is_verified():
    assignment = job("fusible_models:hand_written", training={"fuse": True, "precision": "bf16"})
    verified = verified_job(assignment, 2)
    assert harness.graph_of(verified).fused
    assert verify(verified, harness.plan_of(verified), lambda _: None).matches


@SLOW
def test_fused_ops_are_timed():
    assignment = job("fusible_models:transformer", training={"fuse": True, "precision": "bf16"})
    graph, profile = measure(assignment)
    timed = {op.kind for op in graph.ops if op.timing in profile.timings}
    assert timed >= {"head_loss", "scaled_rms_norm", "rotary_embedding", "gated_activation"}


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("entrypoint", "params", "pins", "divided"),
    [
        ("transformer", {"family": "qwen3", "evaluate": True}, {"sequence": True}, {EMBEDDING, HEAD}),
        pytest.param(
            "transformer",
            {"evaluate": True, "reads_logits": True, **TIED},
            {"stages": 2},
            {EMBEDDING},
            marks=SLOW,
        ),
        pytest.param(
            "transformer", {"family": "gpt2"}, {"context": 2}, {"transformer.wte.weight"}, marks=SLOW
        ),
        pytest.param("transformer", {"vocab_size": 89}, {}, set(), marks=SLOW),
        pytest.param(
            "hand_written",
            {"loss": "shifted", "ragged": True, "evaluate": True},
            {"replicas": 2, "sharded": True},
            {"embed.weight", "head.weight", "head.bias"},
            marks=SLOW,
        ),
        pytest.param(
            "hand_written",
            {"loss": "weighted"},
            {"device": "gpu", "recompute": True},
            {"embed.weight", "head.weight", "head.bias"},
            marks=[SLOW, GPU],
        ),
    ],
    ids=["sequence", "tied across stages", "gpt2 with context", "odd", "smoothed and sharded", "by token"],
)
def test_a_tensor_group_divides_the_vocabulary(entrypoint, params, pins, divided, tmp_path):
    graph = check(entrypoint, params, tmp_path, tensor=2, **pins)
    classes = params.get("vocab_size", CLASSES)
    assert {p.name for p in graph.parameters if p.tensor_sharded and classes in p.shape} == divided


@SLOW
@GPU
def test_fused_ops_in_bf16_are_as_close_to_fp32_as_plain_autocast_is(tmp_path):
    name, params, settings = "fusible_models:transformer", {"family": "qwen3", **TIED}, {"steps": 5}
    in_bf16 = job(
        name, params, training=settings | {"fuse": True, "precision": "bf16"}, device="gpu", tensor=2
    )
    exact, rounded = (
        harness.plain(
            job(name, params, training=settings | {"precision": p}),
            training=loss_only(name, params, settings),
        )
        for p in ("fp32", "bf16")
    )
    own_error = harness.update_error(rounded, exact)
    assert own_error / 10 < harness.update_error(harness.train(in_bf16, tmp_path), exact) < 1.5 * own_error


@SLOW
def test_a_mixture_with_a_divided_vocabulary_resumes_whole(tmp_path):
    name, settings = "fusible_models:transformer", {"fuse": True, "steps": 5}
    params = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    harness.train(job(name, params, training=settings | {"steps": 2}, tensor=2), tmp_path)
    whole = job(name, params, training=settings)
    expected = harness.plain(whole, training=loss_only(name, params, settings))
    harness.assert_matches(harness.train(whole, tmp_path), expected)
