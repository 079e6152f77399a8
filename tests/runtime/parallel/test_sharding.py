"""Every level and degree of sharding trains, evaluates and resumes as plain PyTorch does."""

import pytest
import torch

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
        ("optimizer", {"replicas": 4, "shards": 2}),
        pytest.param("gradients", {"replicas": 2, "stages": 2, "schedule": "interleaved"}, marks=slow),
        pytest.param("weights", {"replicas": 2, "stages": 2, "schedule": "zero-bubble"}, marks=slow),
        pytest.param("optimizer", {"replicas": 2, "stages": 2, "schedule": "zero-bubble"}, marks=slow),
        pytest.param("weights", {"replicas": 4, "shards": 2}, marks=slow),
        pytest.param(None, {"replicas": 4, "shards": 2}, marks=slow),
    ],
    ids=str,
)
def test_awkward_weights_match_plain_pytorch(level, pins, tmp_path):
    assignment = job("sharded_models:awkward", training=SETTINGS, microbatches=2, **pins)
    _, expected = harness.check(assignment, tmp_path, planned(assignment, level))
    assert_evaluates_alike(assignment, tmp_path, expected)
