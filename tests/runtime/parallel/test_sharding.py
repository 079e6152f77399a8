"""Every level and degree of sharding trains, evaluates and resumes as plain PyTorch does."""

import pytest
import torch

from autostage.runtime.weights.stored_files import read_tensors
from tests import gpus
from tests.runtime import harness
from tests.runtime.harness import job

slow = pytest.mark.slow
SETTINGS = {"steps": 5, "maxGradNorm": 0.5}


def planned(assignment, level=None, **changes):
    """Returns the job's plan, on the graph and with a segment for each layer if it has a `level`."""
    plan = harness.plan_of(assignment)
    if level is None:
        return plan
    ops = harness.graph_of(assignment).ops
    layers = [".".join(op.module.split(".")[:2]) for op in ops]
    starts = [at for at in range(1, len(ops)) if layers[at] != layers[at - 1]]
    chunks = [chunk.model_copy(update={"segment_starts": starts}) for chunk in plan.chunks]
    update = {"sharded": True, "shard_level": level, "runs_graph": True, "chunks": chunks}
    return plan.model_copy(update=update | changes)


def assert_evaluates_alike(assignment, output, expected):
    training = harness.training_of(assignment)
    with torch.no_grad():
        loss = harness.plain_loss(training, expected.model.eval(), list(training.eval_dataset))
    assert harness.read_metrics(output)[-1]["eval_loss"] == pytest.approx(float(loss), rel=harness.TOLERANCE)


@pytest.mark.parametrize(
    ("level", "pins"),
    [
        ("weights", {"replicas": 2, "recompute": True}),
        pytest.param("optimizer", {"replicas": 4, "shards": 2}, marks=slow),
        pytest.param("weights", {"replicas": 2, "stages": 2, "schedule": "interleaved"}, marks=slow),
        pytest.param("weights", {"replicas": 2, "stages": 2, "schedule": "zero-bubble"}, marks=slow),
        pytest.param("optimizer", {"replicas": 2, "stages": 2, "schedule": "zero-bubble"}, marks=slow),
        ("gradients", {"replicas": 4, "shards": 2}),
        pytest.param(None, {"replicas": 4, "shards": 2}, marks=slow),
    ],
    ids=str,
)
def test_awkward_weights_match_plain_pytorch(level, pins, tmp_path):
    assignment = job("sharded_models:awkward", training=SETTINGS, microbatches=2, **pins)
    _, expected = harness.check(assignment, tmp_path, planned(assignment, level))
    assert_evaluates_alike(assignment, tmp_path, expected)


@slow
def test_a_checkpoint_moves_between_layouts(tmp_path):
    """A checkpoint's index refuses a tensor whose elements were not each written once."""
    layouts = [
        ("weights", {"replicas": 4, "shards": 2}),
        (None, {"replicas": 2, "sharded": False}),
        ("gradients", {"replicas": 2, "stages": 2, "microbatches": 2}),
        (None, {"replicas": 4, "shards": 2}),
        ("optimizer", {"replicas": 4}),
    ]
    for steps, (level, pins) in enumerate(layouts, 1):
        assignment = job("sharded_models:awkward", training=SETTINGS | {"steps": steps}, **pins)
        actual = harness.train(assignment, tmp_path, planned(assignment, level))
    harness.assert_matches(actual, harness.plain(assignment))


@slow
def test_a_first_stage_with_nothing_to_train_only_gathers(tmp_path):
    assignment = job("language_models:lora", training=SETTINGS, stages=2, replicas=2, microbatches=2)
    harness.check(assignment, tmp_path, planned(assignment, "weights"))


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(("level", "recompute"), [("weights", True), ("optimizer", False)])
def test_in_bf16_it_is_as_close_to_fp32_as_plain_autocast_is(level, recompute, tmp_path):
    pins = {"replicas": 2, "microbatches": 2, "recompute": recompute, "device": "gpu"}
    assignment = job("sharded_models:awkward", training=SETTINGS | {"precision": "bf16"}, **pins)
    actual = harness.train(assignment, tmp_path, planned(assignment, level))
    exact = harness.plain(job("sharded_models:awkward", training=SETTINGS, device="gpu"))
    own_error = harness.update_error(harness.plain(assignment), exact)
    assert own_error / 10 < harness.update_error(actual, exact) < 1.5 * own_error
    if actual.events is not None:
        sent = actual.events.where(step=2).sent_bytes()
        assert {dtype for name, dtype in sent if "reduce_scatter" in name} == {"float32"}
        assert sent["all_gather", "bfloat16"] > 10 * sent["all_gather", "float32"]


@slow
def test_one_stage_on_the_graph_shows_a_hook_each_groups_gradient(tmp_path):
    settings = {"steps": 5, "microBatchSize": 2}
    assignment = job("written_models:written", {"habits": ["hooks"]}, training=settings)
    harness.check(assignment, tmp_path, harness.plan_of(assignment).model_copy(update={"runs_graph": True}))


@slow
@pytest.mark.gpu
@pytest.mark.skipif(gpus.are_real(), reason="cuBLAS's workspace is larger than this model")
def test_training_and_evaluation_gather_two_layers_at_a_time(tmp_path):
    params, settings = {"peak_file": str(tmp_path / "peak")}, {"steps": 2, "evalEverySteps": 1}
    assignment = job("sharded_models:deep", params, training=settings, replicas=2, device="gpu")
    harness.train(assignment, tmp_path / "run", planned(assignment, "weights"))
    assert all("eval_loss" in record for record in harness.read_metrics(tmp_path / "run"))
    assert 10 <= int((tmp_path / "peak").read_text()) / 2**20 < 11  # The shards take 8 MiB.


@slow
def test_compiled_segments_find_their_weights_gathered_again(tmp_path):
    settings = SETTINGS | {"compile": True}
    assignment = job("sharded_models:deep", training=settings, replicas=2, microbatches=2)
    plan = planned(assignment, "weights")
    assert plan.compiled
    harness.check(assignment, tmp_path, plan)


@slow
def test_a_mixtures_checkpoint_and_average_move_between_layouts(tmp_path):
    def until(steps, **pins):
        settings = SETTINGS | {"steps": steps, "fuse": True, "emaDecay": 0.5}
        return job("mixtures:mixture", {"family": "mixtral", "layers": 1}, training=settings, **pins)

    layouts = [
        {"replicas": 4, "expert": 2, "microbatches": 2, "shardLevel": "weights"},
        {"replicas": 2, "context": 2, "expert": 2, "sharded": False},
        {"replicas": 4, "shards": 2, "expert": 4, "microbatches": 2, "shardLevel": "weights"},
        {"replicas": 2, "context": 2, "shards": 1, "expert": 2, "shardLevel": "gradients"},
        {"replicas": 2, "stages": 2, "expert": 2, "microbatches": 2, "shardLevel": "optimizer"},
    ]
    for steps, pins in enumerate(layouts, 1):
        actual = harness.train(until(steps, **pins), tmp_path)
    expected = harness.plain(until(5))
    harness.assert_matches(actual, expected)
    average = harness.plain(until(1)).weights
    for steps in range(2, 6):
        average = {
            name: (average[name] + new) / 2 for name, new in harness.plain(until(steps)).weights.items()
        }
    torch.testing.assert_close(read_tensors(tmp_path / "model-ema"), average, rtol=1e-4, atol=1e-6)
