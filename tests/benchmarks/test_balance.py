"""Splits that need not be contiguous, against trying every assignment and against planted ones."""

import math
import random

import numpy as np
import pytest

from autostage.placement.search.reordering.dag import Dag, sum_transfers
from benchmarks.partitioning.balance.search import balanced, lower_bound
from tests.placement.search.test_reordering import Case

NO_EDGES = np.zeros((0, 2), dtype=np.intp)


@pytest.fixture(scope="module")
def cases():
    """Each with a graph whose edges must be ignored, and the best top load."""
    found = []
    for case in map(Case, range(40)):
        case.relays = False
        dag, case.edges = case.dag(), []
        found.append((case, dag, case.best()))
    return found


def test_the_search_matches_brute_force_and_the_bound_holds(cases):
    assert 2 < sum(math.isinf(best) for _, _, best in cases) < 20
    for case, dag, best in cases:
        assert case.top_load(balanced(dag, [], 500_000).tolist()) == pytest.approx(best)
        assert lower_bound(dag) <= best * (1 + 1e-9)


@pytest.mark.parametrize(
    "limits", [(0,), (30_000, math.inf, False), (10**15, 0.0)], ids=["idle", "brief", "late"]
)
def test_a_search_cut_short_is_no_worse_than_its_starts_and_leaves_them_alone(cases, limits):
    draw = np.random.default_rng(0)
    for case, dag, _ in cases:
        starts = draw.integers(dag.devices, size=(3, dag.vertices))
        before = starts.tolist()
        found = balanced(dag, list(starts), *limits)
        assert case.top_load(found.tolist()) <= min(map(case.top_load, before)) * (1 + 1e-9)
        assert starts.tolist() == before


def planted(speeds, length=12):
    """Shuffled chains that are dear to cut. Three of them fill each device's time and memory exactly."""
    draw = random.Random(0)
    works, values = [], []
    for speed in speeds:
        first, second = sorted(draw.sample(range(2, 19), 2))
        for part in (first, second - first, 20 - second):
            values += [((v, v + 1), 5.0) for v in range(len(works), len(works) + length - 1)]
            works += [speed * part / length] * length
    name = draw.sample(range(len(works)), len(works))
    work = np.array(works)[np.argsort(name)]
    transfers = sum_transfers(([name[v] for v in ends], cost) for ends, cost in values)
    return Dag(work[:, None] / speeds, work, 20.0 * np.array(speeds), NO_EDGES, transfers)


def test_whole_chains_are_packed_into_mixed_and_full_devices_the_same_way_each_time():
    dag = planted([1, 1, 2, 3])
    found = balanced(dag, [], 5_000_000)
    assert dag.score(found) == pytest.approx(20)
    assert found.tolist() == balanced(dag, [], 5_000_000).tolist()


@pytest.mark.parametrize(
    ("vertices", "devices", "seconds", "best"), [(1, 3, 1, 1), (5, 1, 1, 5), (60, 3, 0, 0), (3000, 8, 1, 375)]
)
def test_vertices_without_transfers_are_dealt_out_from_one_full_device(vertices, devices, seconds, best):
    room = np.full(devices, math.ceil(vertices / devices))
    dag = Dag(np.full((vertices, devices), seconds), np.ones(vertices), room, NO_EDGES, {})
    assert dag.score(balanced(dag, [np.zeros(vertices, dtype=int)], 5_000_000)) == best
