"""Jobs with fused ops match plain PyTorch under every kind of plan."""

from dataclasses import replace

import pytest
import torch

from autostage.runtime.training import loss_in
from autostage.runtime.verification.check import verified_job, verify
from tests.runtime import harness
from tests.runtime.harness import job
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
