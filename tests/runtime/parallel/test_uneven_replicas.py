"""Replicas with different micro-batch sizes still compute the batch's own gradients."""

import pytest

from tests.runtime import harness


@pytest.mark.parametrize(
    ("family", "sizes", "microbatches", "sharded"),
    [("gpt2", [3, 1], 2, False), ("vit", [2, 6], 1, True)],
)
@pytest.mark.usefixtures("shared_trace")
@pytest.mark.quick_cases(1)
def test_uneven_replicas_match_plain_pytorch(family, sizes, microbatches, sharded, tmp_path):
    assignment = harness.job(f"zoo:{family}", replicas=2, microbatches=microbatches, sharded=sharded)
    assert harness.graph_of(assignment).uneven_replicas
    update = {"replica_sizes": sizes, "micro_batch_size": min(sizes)}
    harness.check(assignment, tmp_path, harness.plan_of(assignment).model_copy(update=update))
