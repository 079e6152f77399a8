"""Unmodified models of ten families train to plain PyTorch's weights under every kind of plan."""

import pytest
import torch

from tests.runtime import harness
from tests.runtime.harness import check, job
from tests.runtime.jobs import zoo

LAYOUTS = {
    "3 stages": {"stages": 3, "microbatches": 2},
    "2x2": {"stages": 2, "replicas": 2, "microbatches": 2},
}


@pytest.mark.parametrize("family", zoo.FAMILIES)
@pytest.mark.quick_cases(3)
def test_a_model_that_each_rank_traces_matches_plain_pytorch(family, tmp_path):
    check(job(f"zoo:{family}", stages=2, microbatches=4, schedule="1f1b"), tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", zoo.FAMILIES)
@pytest.mark.usefixtures("shared_trace")
@pytest.mark.quick_cases(10)
def test_a_split_model_matches_plain_pytorch(family, layout, tmp_path):
    check(job(f"zoo:{family}", **LAYOUTS[layout]), tmp_path)


@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("llama", {"stages": 2, "microbatches": 2, "recompute": True}),
        ("gpt2", {"stages": 2, "microbatches": 2, "schedule": "zero-bubble"}),
        ("gpt2", {"stages": 2, "replicas": 2, "microbatches": 2, "sharded": True}),
    ],
)
@pytest.mark.usefixtures("shared_trace")
def test_tensor_parallelism_matches_plain_pytorch(family, pins, tmp_path):
    assignment = job(f"zoo:{family}", training={"maxGradNorm": 0.5}, tensor=2, **pins)
    assert len(harness.graph_of(assignment).tensor_blocks) == 4  # attention and MLP of two layers
    check(assignment, tmp_path)


@pytest.mark.parametrize("family", ["resnet", "unet"])
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.usefixtures("shared_trace")
def test_recomputation_updates_running_statistics_once(family, stages, tmp_path):
    actual, expected = check(job(f"zoo:{family}", stages=stages, microbatches=2, recompute=True), tmp_path)
    torch.testing.assert_close(actual.weights, dict(expected.weights), rtol=1e-3, atol=1e-5)


def test_the_comparison_fails_on_doubled_gradients():
    def double(model):
        for parameter in model.parameters():
            parameter.grad *= 2

    assignment = job("zoo:gpt2", training={"steps": 1})
    with pytest.raises(AssertionError):
        harness.assert_matches(harness.plain(assignment, spoil=double), harness.plain(assignment))


def test_the_comparison_fails_when_tied_gradients_are_not_added_up(tmp_path):
    assignment = job("faults:gpt2_without_tied_sums", training={"steps": 1}, stages=2)
    actual, expected = (
        harness.train(assignment, tmp_path),
        harness.plain(job("zoo:gpt2", training={"steps": 1})),
    )
    assert actual.losses == pytest.approx(expected.losses)
    assert harness.update_error(actual, expected) > 0.1
