"""Replicas that take different shares of the batch."""

from itertools import product

import pytest

from autostage.api.documents.division import Division
from autostage.placement import plan
from autostage.placement.candidates.problem import Problem
from tests.placement.builders import GIB, gpus, job, node, transformer

MODEL = transformer(layers=4, tokens=8192, uneven_replicas=True, tensor_limit=1)
H100 = "NVIDIA-H100-80GB-HBM3"


def test_any_number_of_devices_can_share_a_batch():
    found = plan(MODEL, gpus(7), job((1, 8), 64))
    assert (len(found.stages), found.microbatches, found.replica_sizes) == (1, 1, [10, 9, 9, 9, 9, 9, 9])
    assert found.lower_bound_seconds < found.step_seconds < found.alternatives[0].step_seconds / 1.4


@pytest.mark.parametrize("fast_gib", [80, 5])
def test_the_shares_match_brute_force(fast_gib):
    topology = gpus(node("fast", 1, H100, device_memory_bytes=fast_gib * GIB), node("slow", 2))
    found = plan(MODEL, topology, job(3, 16, microbatches=1, sharded=False, recompute=False))
    problem = Problem(MODEL, topology, "fp32")
    others = [
        problem.split_of(found.model_copy(update={"replica_sizes": [a, b, 16 - a - b]}))
        for a, b in product(range(1, 15), repeat=2)
        if a + b < 16
    ]
    assert found.step_seconds == pytest.approx(min(one.step_seconds for one in others if one.fits))
    assert problem.split_of(found).fits and (found.replica_sizes[0] > 8) == (fast_gib == 80)


@pytest.mark.parametrize(
    ("graph", "spec"),
    [
        (MODEL, job((1, 7), 64, size=8)),
        (MODEL, job((1, 7), 64, replicas=4)),
        (MODEL, job((1, 7), 64, stages=2)),
        (MODEL.model_copy(update={"uneven_replicas": False}), job((1, 7), 64)),
        (MODEL.model_copy(update={"division": Division(rewritten=True)}), job((1, 7), 64)),
    ],
)
def test_shares_stay_even_where_pins_or_the_model_ask_for_it(graph, spec):
    assert not plan(graph, gpus(7), spec).replica_sizes


@pytest.mark.parametrize("pins", [{"recomputeOps": "all"}, {"recomputeLayers": 1.0}], ids=str)
def test_uneven_shares_recompute_if_a_pin_says_what_to(pins):
    found = plan(MODEL, gpus(7), job((1, 7), 64, stages=1, **pins))
    assert found.replica_sizes and found.stages[0].recompute
