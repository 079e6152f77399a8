"""Chunks that form a graph, on any stages and in any legal order, train as plain PyTorch does."""

import random

import pytest
import torch

from autostage.api.errors import UserError
from tests.runtime import harness
from tests.runtime.harness import check, graph_of, job
from tests.runtime.jobs import zoo
from tests.runtime.parallel.branched_plans import branched_plan, legal_cuts, random_plan


def at_random(assignment, chunks, seed=0):
    return random_plan(graph_of(assignment), assignment.spec, random.Random(seed), chunks)


def towers_apart(assignment):
    """Stage 0 has the batch, then hands it to itself and to stage 1, and joins the two towers."""
    graph = graph_of(assignment)
    items = [index for index, op in enumerate(graph.ops) if op.module.startswith("items")]
    starts = {0: 0, legal_cuts(graph)[0]: 0, items[0]: 1, items[-1] + 1: 0}
    plan = branched_plan(graph, assignment.spec, starts, random.Random(0))
    assert [[source.chunk for source in chunk.sources] for chunk in plan.chunks] == [[], [0], [0], [0, 1, 2]]
    return plan


def test_two_towers_fork_and_join_across_ranks_with_the_loss_on_stage_0(tmp_path):
    assignment = job("zoo:job", {"family": "two_towers"}, stages=2, microbatches=2)
    check(assignment, tmp_path, towers_apart(assignment))


@pytest.mark.parametrize("family", zoo.BRANCHED)
@pytest.mark.usefixtures("shared_trace")
def test_what_the_learned_placer_plans_matches_plain_pytorch(family, tmp_path):
    worth_two_stages = {"globalBatchSize": 128}
    assignment = job(
        "zoo:job", {"family": family}, training=worth_two_stages, stages=2, microbatches=2, placer="learned"
    )
    plan = harness.plan_of(assignment)
    assert plan.placer == "learned" and plan.branched
    assert any(plan.chunks[s.chunk].stage != chunk.stage for chunk in plan.chunks for s in chunk.sources)
    check(assignment, tmp_path, plan)


def test_a_plan_that_misses_a_source_is_refused(tmp_path):
    assignment = job("zoo:job", {"family": "two_towers"}, stages=2, microbatches=2)
    plan = towers_apart(assignment)
    del plan.chunks[3].sources[2]
    with pytest.raises(UserError, match=r"chunk 3 reads \w+ from chunk 2, which is not among its sources"):
        harness.train(assignment, tmp_path, plan)


@pytest.mark.parametrize(
    ("entrypoint", "pins"),
    [
        ("zoo:inception", {"stages": 3, "schedule": "zero-bubble"}),
        ("zoo:unet", {"stages": 2, "recompute": True}),
        ("language_models:ragged", {"stages": 2, "tensor": 2}),
    ],
    ids=str,
)
@pytest.mark.quick_cases(1)
def test_random_chunks_on_random_stages(entrypoint, pins, tmp_path):
    assignment = job(entrypoint, microbatches=2, **pins)
    actual, expected = check(assignment, tmp_path, at_random(assignment, chunks=12))
    torch.testing.assert_close(actual.weights, dict(expected.weights), rtol=1e-3, atol=1e-5)


def test_writes_through_views_with_a_chunk_at_every_cut(tmp_path):
    assignment = job("tests.runtime.capture.test_op_order:entangled", stages=2, microbatches=2)
    assert any(op.overwrites for op in graph_of(assignment).ops)
    check(assignment, tmp_path, at_random(assignment, chunks=1000))


def test_a_weights_gradient_shares_no_memory_with_one_that_waits(tmp_path):
    assignment = job("regressions:positions", stages=2, microbatches=8, schedule="zero-bubble")
    plan = branched_plan(graph_of(assignment), assignment.spec, {0: 0, 4: 1}, random.Random(0))
    plan.stages[1].actions.sort(key=lambda action: "W" in action)
    check(assignment, tmp_path, plan)


@pytest.mark.usefixtures("shared_trace")
@pytest.mark.slow
def test_replicas_clip_evaluate_and_swap_checkpoints_with_a_chain(tmp_path):
    """The model has tied weights and padded labels."""
    for steps, replicas, chunks in [(1, 1, 9), (2, 1, None), (4, 2, 14)]:
        assignment = job(
            "language_models:language_model",
            {"evaluate": True},
            training={"steps": steps, "maxGradNorm": 0.3},
            stages=2,
            replicas=replicas,
            microbatches=2,
        )
        _, expected = check(assignment, tmp_path, chunks and at_random(assignment, chunks))
    training = harness.training_of(assignment)
    loss = harness.plain_loss(training, expected.model.eval(), training.eval_dataset).item()
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)
