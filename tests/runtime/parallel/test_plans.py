"""Every dimension of a plan, alone and combined, leaves the result as plain PyTorch's."""

import random

import pytest
import torch

from tests.runtime import harness
from tests.runtime.harness import check, job

DEEP = {"layers": 4}
CLIPPED = {"maxGradNorm": 0.3, "steps": 4}


@pytest.mark.parametrize(
    "pins",
    [
        {"microbatches": 1},
        {"microbatches": 4},
        {"microbatches": 2, "recompute": True},
        {"replicas": 2, "microbatches": 1},
        {"replicas": 2, "microbatches": 2},
        {"replicas": 2, "microbatches": 2, "sharded": True},
        {"replicas": 2, "microbatches": 1, "sharded": True, "recompute": True},
        {"stages": 2, "microbatches": 4, "schedule": "gpipe"},
        {"stages": 4, "microbatches": 2, "schedule": "1f1b"},
        {"stages": 2, "microbatches": 4, "schedule": "interleaved"},
        {"stages": 3, "microbatches": 8, "schedule": "zero-bubble"},
        {"stages": 2, "microbatches": 4, "recompute": True},
        {"stages": 2, "replicas": 2, "microbatches": 2, "schedule": "interleaved"},
        {"stages": 2, "replicas": 2, "microbatches": 2, "schedule": "zero-bubble"},
        {"stages": 2, "replicas": 2, "microbatches": 2, "sharded": True, "recompute": True},
        {"replicas": 2, "tensor": 2, "microbatches": 2},
    ],
    ids=str,
)
@pytest.mark.usefixtures("shared_trace")
@pytest.mark.quick_cases(9)
def test_tied_weights_padding_groups_clipping_and_a_scheduler(pins, tmp_path):
    check(job("language_models:language_model", DEEP, training=CLIPPED, **pins), tmp_path)


def test_the_clipping_in_these_tests_has_an_effect():
    clipped = harness.plain(job("language_models:language_model", DEEP, training=CLIPPED))
    assert (
        harness.update_error(
            harness.plain(job("language_models:language_model", DEEP, training={"steps": 4})), clipped
        )
        > 0.1
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_cases(4)
def test_random_graphs_at_random_legal_cuts(seed, tmp_path):
    draw = random.Random(seed)
    schedule = draw.choice(["gpipe", "1f1b", "interleaved", "zero-bubble"])
    assignment = job("random_graphs:random_net", {"seed": seed}, stages=3, microbatches=4, schedule=schedule)
    legal = [index + 1 for index, op in enumerate(harness.graph_of(assignment).ops) if op.cut_after]
    plan = harness.plan_of(assignment)
    check(assignment, tmp_path, harness.cut_at(plan, *sorted(draw.sample(legal, len(plan.chunks) - 1))))


@pytest.mark.parametrize("pins", [{"stages": 3}, {"stages": 2, "replicas": 2}, {"tensor": 2}], ids=str)
@pytest.mark.quick_cases(1)
def test_frozen_weights_and_lora(pins, tmp_path):
    assignment = job("language_models:lora", microbatches=2, **pins)
    plan = harness.plan_of(assignment)
    if pins.get("stages") == 3:
        ops = harness.graph_of(assignment).ops
        cuts = [next(i for i, op in enumerate(ops) if op.module.startswith(f"blocks.{n}")) for n in (1, 3)]
        plan = harness.cut_at(harness.plan_of(job("language_models:lora", stages=3, schedule="1f1b")), *cuts)
    actual, expected = check(assignment, tmp_path, plan)
    assert actual.weights["embed.weight"].equal(expected.initial["embed.weight"])


@pytest.mark.parametrize("pins", [{"stages": 2}, {"replicas": 2}], ids=str)
def test_bf16_follows_autocast_and_keeps_fp32_weights(pins, tmp_path):
    assignment = job("language_models:language_model", training={"precision": "bf16"}, microbatches=2, **pins)
    actual = harness.train(assignment, tmp_path)
    harness.assert_matches(actual, harness.plain(assignment), tolerance=0.03)
    assert harness.update_error(actual, harness.plain(job("language_models:language_model"))) > 1e-3
    assert {weight.dtype for weight in actual.weights.values()} == {torch.float32}


def test_adamw_gives_the_same_losses(tmp_path):
    assignment = job(
        "language_models:language_model", {"optimizer": "adamw"}, training={"steps": 6}, stages=2
    )
    assert harness.train(assignment, tmp_path).losses == pytest.approx(
        harness.plain(assignment).losses, rel=1e-4
    )


def test_sharded_blocks_whose_outputs_are_written_in_place(tmp_path):
    check(job("regressions:written_views", replicas=2, sharded=True), tmp_path)
