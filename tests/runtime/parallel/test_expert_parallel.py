"""Ranks that divide a mixture's experts train as plain PyTorch does, balance loss and padding included."""

import pytest
import torch

from autostage.api.errors import UserError
from tests.runtime import harness
from tests.runtime.jobs.mixtures import BALANCED

SLOW = pytest.mark.slow


def job(family, params=None, training=None, **pins):
    params = {"family": family, "settings": BALANCED, **(params or {})}
    training = {"steps": 5, "fuse": True, "maxGradNorm": 1.0, **(training or {})}
    return harness.job("mixtures:mixture", params, training=training, **{"replicas": 2, "expert": 2, **pins})


def test_training_and_an_evaluation_whose_last_batch_leaves_a_rank_without_samples(tmp_path):
    assignment = job("qwen3_moe", {"evaluated": True, "layers": 1}, {"fuse": None})
    _, expected = harness.check(assignment, tmp_path)
    assert harness.plan_of(assignment).expert == 2
    training, model = harness.training_of(assignment), expected.model.eval()
    batches = training.eval_dataset[:8], training.eval_dataset[8:]
    labels = [sum(int((row["labels"][1:] != -100).sum()) for row in batch) for batch in batches]
    with torch.no_grad():
        total = sum(
            n * harness.plain_loss(training, model, rows) for n, rows in zip(labels, batches, strict=True)
        )
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(
        float(total) / sum(labels), rel=1e-4
    )


@SLOW
@pytest.mark.parametrize(
    ("family", "params", "pins"),
    [
        ("gpt_oss", {"layers": 1}, {"replicas": 4, "sharded": True, "recompute": True}),
        ("mixtral", {"settings": {}}, {"stages": 2, "microbatches": 2, "schedule": "zero-bubble"}),
        ("qwen3_moe", {"layers": 1}, {"replicas": 1, "context": 2, "tensor": 2, "sequence": True}),
        ("qwen3_moe", {"layers": 1, "lora": "attention"}, {}),
    ],
    ids=str,
)
def test_with_other_techniques(family, params, pins, tmp_path):
    harness.check(job(family, params, **pins), tmp_path)


@SLOW
@pytest.mark.gpu
def test_in_bf16_a_layer_waits_once_for_its_counts(tmp_path):
    assignment = job("mixtral", training={"precision": "bf16"}, device="gpu", microbatches=1)
    actual = harness.train(assignment, tmp_path)
    assert harness.update_error(actual, harness.plain(assignment)) < 0.1
    if actual.events is not None:
        syncs = actual.events.where(kind="sync", rank=1, step=2)
        assert sum("experts" in event.caller.rpartition("/runtime/")[2] for event in syncs) == 2
        first, *_ = actual.events.where(kind="transfer", name="all_to_all", rank=1)
        assert "communicators" in first.caller  # NCCL has its buffers before torch fills the GPU.


@SLOW
def test_experts_that_may_not_be_fused_cannot_be_divided():
    with pytest.raises(UserError, match=r"expert is 2.*training\.fuse is false"):
        harness.plan_of(job("mixtral", {"layers": 1}, {"fuse": False}))
