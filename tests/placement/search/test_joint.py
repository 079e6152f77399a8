"""The whole search, against brute force over every config, mapping, cut and recomputation."""

import math
import random
from collections import Counter
from dataclasses import replace
from itertools import combinations, pairwise, permutations, product

import pytest

from autostage.api.hardware.topology import Network
from autostage.placement import DoesNotFit, plan
from autostage.placement.candidates.candidate import Split
from autostage.placement.candidates.preference import Preference
from autostage.placement.candidates.problem import Problem
from autostage.placement.planner import CUT_SHORT
from autostage.placement.search import joint, ranking
from autostage.placement.search.bounds import LowerBounds
from autostage.placement.search.forecast import slacks_for
from autostage.placement.search.legal_configs import legal_configs
from tests.placement.builders import A100, GIB, gpus, job, node, random_graph, transformer


def every_split(problem, spec):
    devices = [one.name for one in problem.topology.nodes for _ in range(one.free_devices)]
    for config in legal_configs(problem.chains, spec):
        chain, width = problem.chains.of(config.sharing), config.dims.devices_per_stage
        assignments = {
            tuple(
                tuple(sorted(chosen[first : first + width])) for first in range(0, config.dims.devices, width)
            )
            for chosen in permutations(devices, config.dims.devices)
        }
        choices = chain.rungs(config)
        for stage_machines, per_node in product(sorted(assignments), (False, True)):
            stage_nodes = [list(Counter(stage).items()) for stage in stage_machines]
            candidate = problem.split(config, stage_nodes, [], [], per_node).candidate
            if per_node and not candidate.mapping.shares_pods:
                continue
            variants = [replace(candidate, slack=one) for one in slacks_for(chain, config, candidate.mapping)]
            for cuts in combinations(range(1, chain.atoms), config.chunks - 1):
                positions = [0, *cuts, chain.atoms]
                if all(chain.working[a] < chain.working[b] for a, b in pairwise(positions)):
                    for recompute in product(choices, repeat=config.dims.stages):
                        splits = (Split(one, positions, list(recompute)) for one in variants)
                        yield from (split for split in splits if split.fits)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_cases(6)
def test_small_jobs_on_mixed_clusters_match_brute_force(seed):
    rng = random.Random(seed)
    nodes = [
        node(
            name,
            count,
            rng.choice([A100, "Tesla-T4", "NVIDIA-L4"]),
            device_memory_bytes=int(rng.uniform(2.4, 4) * GIB),
            switches=[rng.choice("xy")],
            network=rng.choice([None, *[Network(profile="fast", gigabits_per_second=100)] * 3]),
        )
        for name, count in zip("abc", rng.choice([(1, 1, 1), (2, 1), (2, 1, 1)]), strict=False)
    ]
    graph, topology, devices = random_graph(rng, 7), gpus(*nodes), (rng.choice([1, 2, 3]), 3)
    spec = job(devices, 6, placer="dp")  # Brute force tries only chains, which the learned placer can beat.
    problem, preference = Problem(graph, topology, "fp32"), Preference("Auto")
    splits, bounds = list(every_split(problem, spec)), LowerBounds(problem)
    if not splits:
        with pytest.raises(DoesNotFit):
            plan(graph, topology, spec)
        return
    found = plan(graph, topology, spec)
    best = min(splits, key=preference.score)
    assert preference.score(problem.split_of(found)) == pytest.approx(preference.score(best))
    unpinned = problem.split_of(plan(graph, topology, job(devices, 6)))
    assert preference.score(unpinned) <= preference.score(best) * (1 + 1e-9)
    for split in splits:
        assert bounds.of(split.candidate.config) <= split.step_seconds
        if split.candidate.config.dims.devices <= found.devices:
            assert found.lower_bound_seconds <= split.step_seconds * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_forecasts_hide_no_candidate_that_is_much_better(seed, monkeypatch):
    rng = random.Random(seed)
    graph = transformer(rng.choice([12, 20]), rng.choice([256, 4096]), rng.choice([1000, 50000]), 1024)
    nodes = [node(name, rng.choice([1, 2, 4]), rng.choice([A100, "NVIDIA-L4"])) for name in "ab"]
    topology, spec = gpus(*nodes), job((2, 4), 8)

    def score():
        split = Problem(graph, topology, "fp32").split_of(plan(graph, topology, spec))
        return Preference("Auto").score(split)

    pruned = score()
    for module, limit in ((joint, "_FORECAST_ERROR"), (joint, "_EFFORT"), (ranking, "_PRUNE_FACTOR")):
        monkeypatch.setattr(module, limit, 1e9)
    assert pruned <= 1.01 * score()


def test_a_search_with_no_time_returns_a_plan_and_says_so():
    graph, topology = transformer(layers=24, width=4096, tokens=1024), gpus(8, 8)
    hurried, patient = (plan(graph, topology, job((2, 16)), limit) for limit in (0, math.inf))
    assert CUT_SHORT in hurried.notes and CUT_SHORT not in patient.notes
    assert hurried.devices >= 2
