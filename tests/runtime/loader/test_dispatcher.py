"""Replicas neither repeat nor lose samples where each process would read others."""

import pytest

from tests.runtime import harness
from tests.runtime.jobs.unrepeatable_data import SAMPLES


@pytest.mark.parametrize(
    ("kind", "pins", "is_shared"),
    [
        ("streamed", {"replicas": 2, "microbatches": 2}, True),
        ("listed and noisy", {"replicas": 2}, True),
        ("listed", {"replicas": 2}, True),
        ("fixed", {"replicas": 2}, False),
        ("noisy", {"tensor": 2}, True),
        ("fixed", {"tensor": 2}, False),
        ("streamed", {"stages": 2, "replicas": 2}, True),
    ],
    ids=str,
)
@pytest.mark.quick_cases(2)
def test_every_sample_is_seen_once_in_each_epoch(kind, pins, is_shared, tmp_path):
    assignment, said = harness.job("unrepeatable_data:job", {"kind": kind}, training={"steps": 5}, **pins), []
    actual = harness.train(assignment, tmp_path, observe=said.append)
    expected = harness.plain(assignment)
    harness.assert_matches(actual, expected)
    loss = harness.plain_loss(harness.training_of(assignment), expected.model, SAMPLES)
    assert harness.read_metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert any("reads the data for all" in str(event) for event in said) == is_shared
