"""A job is fused unasked only where that gains much, and breaks nothing that ran as a module."""

import pytest

from autostage.runtime.capture.program import FUSED_SUFFIX
from autostage.runtime.tracer.trace import trace
from tests.runtime import harness
from tests.runtime.harness import job

SLOW = pytest.mark.slow


def graph_of(entrypoint, params=None, pins=None, **training):
    assignment = job(
        f"fusible_models:{entrypoint}", params, training={"globalBatchSize": 64, **training}, **pins or {}
    )
    graph = trace(harness.training_of(assignment), assignment.spec)
    assert graph.fused == graph.fingerprint.endswith(FUSED_SUFFIX)
    return graph


def test_large_logits_are_fused_and_small_ones_are_not():
    assert graph_of("large_vocabulary").fused
    assert not graph_of("large_vocabulary", fuse=False).fused
    assert not graph_of("hand_written").fused


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("annealing", "may change `temperature`"),
        pytest.param("hook", "the hook on 1.bias", marks=SLOW),
        pytest.param("branch", "takes another branch", marks=SLOW),
        pytest.param("fixed size", "fixes its batch size", marks=SLOW),
    ],
)
def test_a_job_that_needs_its_module_keeps_it(habit, reason):
    graph = graph_of("large_vocabulary", {"habit": habit}, microBatchSize=4)
    assert not graph.fused
    assert any(reason in note and "training.fuse" in note for note in graph.notes)


@SLOW
def test_a_pin_that_needs_the_graph_anyway_is_fused():
    assert graph_of("large_vocabulary", {"habit": "annealing"}, {"stages": 2}).fused
