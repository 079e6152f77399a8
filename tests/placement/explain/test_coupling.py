"""Plans for jobs whose samples are coupled."""

import re

import pytest

from autostage.api.documents.division import Division
from autostage.placement import plan
from autostage.placement.errors import DoesNotFit
from tests.placement.builders import GIB, gpus, job, node, transformer

REASON = "BatchNorm normalises over the batch at net.py:7"


def coupled(exchanged_bytes=1000, **division):
    graph = transformer(coupling_reason=REASON, division=Division(**division))
    graph.ops[-1].exchanges, graph.ops[-1].exchanged_bytes = 1, exchanged_bytes
    return graph


def test_replicas_take_one_pass_each_unless_their_exchange_costs_more():
    exchange = {"over_replicas": True, "exchanges": True}
    cheap = plan(coupled(**exchange), gpus(4), job(4, tensor=1))
    assert (cheap.replicas, cheap.microbatches, cheap.division) == (4, 1, Division(**exchange))
    assert any(REASON in note for note in cheap.notes)
    dear = plan(coupled(1000 * GIB, **exchange), gpus(4), job(4, tensor=1))
    assert (dear.replicas, dear.microbatches, dear.division) == (1, 1, Division())


def test_a_rewritten_graph_is_run_only_where_the_batch_is_divided():
    graph = transformer(division=Division(rewritten=True))
    assert not plan(graph, gpus(2), job(2, replicas=2)).runs_module
    assert plan(graph, gpus(2), job(2, size=4, replicas=2)).runs_module
    assert plan(graph, gpus(1), job(1, microbatches=1)).runs_module


def test_the_plan_says_what_groups_would_gain():
    found = plan(coupled(), gpus(4), job(4, tensor=1))
    size, gain = re.search(r"microBatchSize: (\d+), .* ([\d.]+)x as fast", " ".join(found.notes)).groups()
    grouped = plan(coupled(), gpus(4), job(4, size=int(size), tensor=1))
    assert found.step_seconds / grouped.step_seconds == pytest.approx(float(gain), rel=0.05)
    assert not any("microBatchSize" in note for note in grouped.notes)


def test_a_batch_that_fits_only_in_groups_is_refused_with_the_line_and_the_field():
    small, spec = gpus(node("a", 1, device_memory_bytes=8 * GIB)), job(1, 4096)
    assert plan(transformer(), small, spec).microbatches > 1
    with pytest.raises(DoesNotFit, match=r"training\.microBatchSize.*net\.py:7"):
        plan(coupled(), small, spec)
