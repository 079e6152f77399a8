"""The bottleneck of plans whose bottleneck is known by construction."""

import pytest

from autostage import placement
from autostage.report import diagnosis
from tests.placement.builders import gpus, job, transformer

WIDE = transformer(layers=8, width=2048, tokens=1024)


def plan(graph, cluster, batch=64, **pins):
    pins = {"stages": 1, "replicas": 1, "tensor": 1, "recompute": False, "placer": "dp", **pins}
    devices = pins["stages"] * pins["replicas"] * pins["tensor"]
    return placement.plan(graph, cluster, job(devices, batch, **pins))


@pytest.mark.parametrize(
    ("graph", "cluster", "pins", "cause", "words"),
    [
        (WIDE, gpus(1), {}, "compute", "no wait is large"),
        (WIDE, gpus(2), {"replicas": 2}, "compute", "no wait is large"),
        (transformer(8, 2048, tokens=8), gpus(1, 1), {"replicas": 2}, "links", "each other's data"),
        (
            WIDE,
            gpus(4),
            {"stages": 4, "microbatches": 2, "schedule": "gpipe"},
            "idle stages",
            "2 micro-batches",
        ),
        (
            transformer(1, vocabulary=10**5),
            gpus(3),
            {"stages": 3, "microbatches": 16},
            "idle stages",
            "unbalanced",
        ),
        (WIDE, gpus(1), {"recompute": True}, "memory", "Recomputing"),
    ],
)
def test_a_plan_is_limited_by_what_was_built_into_it(graph, cluster, pins, cause, words):
    found = diagnosis.predicted(plan(graph, cluster, **pins))
    assert found.cause == cause
    assert words in found.finding
    assert sum(found.shares.values()) == pytest.approx(1)


def test_a_larger_batch_is_advised_only_where_it_would_hide_the_links():
    replicated = plan(transformer(8, 2048, tokens=8), gpus(1, 1), replicas=2)
    assert "globalBatchSize" in diagnosis.predicted(replicated).advice
    split = plan(WIDE, gpus(2), tensor=2)
    split.link_seconds = split.stages[0].busy_seconds / 2
    split.stages[0].compute_seconds = split.stages[0].busy_seconds - split.link_seconds
    found = diagnosis.predicted(split)
    assert found.cause == "links"
    assert "tensor parallelism" in found.advice and "globalBatchSize" not in found.advice


def test_a_wait_for_data_counts_once_it_is_a_real_part_of_the_step():
    alone = plan(WIDE, gpus(1))
    assert diagnosis.predicted(alone, 0.05 * alone.step_seconds).cause == "compute"
    slow = diagnosis.predicted(alone, alone.step_seconds)
    assert (slow.cause, slow.shares["input"]) == ("input", pytest.approx(0.5))


def test_a_plan_that_does_not_list_its_parts_still_blames_slow_links():
    stored = plan(transformer(8, 2048, tokens=8), gpus(1, 1), replicas=2, sharded=False)
    stored.link_seconds = stored.stages[0].compute_seconds = None
    assert diagnosis.predicted(stored).cause == "links"
