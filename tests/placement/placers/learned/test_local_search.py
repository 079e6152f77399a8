"""Placements, their list schedule and their refinement, against the simulator and brute force."""

import itertools
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from autostage.api.documents.graph import Op
from autostage.api.schedule.plan_check import check
from autostage.placement.candidates.problem import Problem
from autostage.placement.config.parallel_config import OpSharing
from autostage.placement.costs.chain import Chain
from autostage.placement.placers.learned.local_search import levelling, moves
from autostage.placement.placers.learned.local_search.chunking import BACKWARD, FORWARD
from autostage.placement.placers.learned.local_search.groups import atoms_of
from autostage.placement.placers.learned.local_search.list_schedule import play
from autostage.placement.placers.learned.local_search.refine import FOR_IMITATION, FOR_SEARCH, refined
from autostage.placement.placers.learned.local_search.task import NO_PASSES
from autostage.placement.placers.learned.local_search.to_split import _ordered, split_of
from autostage.placement.plan_builder import plan_of
from tests.placement.builders import GIB, cpus, gpus, job, node, random_graph, task_of, towers


def random_cases(count):
    rng = random.Random(0)
    for _ in range(count):
        graph = random_graph(rng, rng.randint(6, 16))
        for index, op in enumerate(graph.ops[2:-1], start=2):
            op.inputs = [rng.randrange(index)] if rng.random() < 0.4 else op.inputs
        topology = rng.choice([gpus(3), gpus(node("a", 1), node("b", 1, "Tesla-T4")), cpus(3)])
        task = task_of(graph, topology, rng.randint(1, 5), rng.choice(["1f1b", "gpipe", "zero-bubble"]))
        yield task, np.array([rng.randrange(task.devices) for _ in range(task.groups.count)])


def longest_way(split):
    """The step, by recursion over what each pass waits for."""
    chunks, stages = split.seconds
    order, stage_of = split.candidate.order.of_stages, split.candidate.stage_of
    seconds = dict(zip(split.edges, split._transfers, strict=True))
    at = {
        (one.chunk, one.kind.replace("I", "B"), one.microbatch): i
        for own in order
        for i, one in enumerate(own)
    }

    def peers(one, sends):
        onward = (one.kind == "F") == sends
        pairs = [] if one.kind == "W" else [pair for pair in seconds if pair[not onward] == one.chunk]
        return [(pair[onward], seconds[pair][one.kind != "F" :: 2]) for pair in pairs]

    @cache
    def end(stage, index):
        one, start = order[stage][index], end(stage, index - 1) if index else 0.0
        for peer, (_, latency) in peers(one, sends=False):
            sent = at[peer, one.kind.replace("I", "B"), one.microbatch]
            start = max(start, through(stage_of[peer], sent, one.chunk) + latency)
        cost = chunks[one.chunk]
        halves = {"I": cost.backward - cost.weight_gradients, "W": cost.weight_gradients}
        return start + {"F": cost.forward, "B": cost.backward, **halves}[one.kind]

    def through(stage, index, reader):
        free = 0.0
        for earlier in range(index + 1):
            for peer, (transfer, _) in peers(order[stage][earlier], sends=True):
                if stage_of[peer] == stage_of[reader]:
                    free = max(free, end(stage, earlier)) + transfer
                    if (earlier, peer) == (index, reader):
                        return free

    return max(end(s, len(own) - 1) for s, own in enumerate(order)) + max(stage.update for stage in stages)


def test_any_placement_gives_a_sound_plan_that_takes_as_long_as_its_longest_way():
    for task, placement in random_cases(40):
        split = split_of(task, placement)
        assert split.step_seconds == pytest.approx(longest_way(split))
        plan = plan_of(split, job(task.devices))
        check(plan)
        problem = Problem(task.candidate.chain.graph, task.candidate.mapping.cluster.topology, "fp32")
        assert problem.split_of(plan).step_seconds == pytest.approx(plan.step_seconds)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero-bubble"])
def test_the_searchs_estimate_is_the_simulators_time(schedule):
    task, rng = (
        task_of(towers(), gpus(node("a", 1), node("b", 1, "Tesla-T4")), schedule=schedule),
        random.Random(1),
    )
    for _ in range(5):
        placement = np.array([rng.randrange(2) for _ in range(task.groups.count)])
        estimate = task.seconds(placement[None])[0]
        assert _ordered(task, placement, task.rule).step_seconds == pytest.approx(estimate, rel=0.01)
        assert split_of(task, placement).step_seconds <= 1.01 * estimate


def test_a_value_comes_from_the_op_that_overwrote_it():
    graph = towers(layers=2)
    graph.ops[2].overwrites = [1]
    graph.ops.append(Op(name="late", kind="view", inputs=[1], cut_after=True))
    reads = atoms_of(Chain(graph, OpSharing())).reads
    assert reads[reads[:, 0] == len(graph.ops) - 1, 1:].tolist() == [[2, 1]]


def test_merging_keeps_the_borders_asked_for_and_makes_even_groups_without_a_cycle():
    task = task_of(towers(layers=60), gpus(2))
    merged = task.merged(20, kept=(7, 8))
    assert merged.groups.count == 20
    assert {7, 8} < set(merged.groups.positions.tolist())
    assert (merged.groups.edges[:, 0] < merged.groups.edges[:, 1]).all()
    assert merged.work_seconds.sum(axis=0) == pytest.approx(task.work_seconds.sum(axis=0))
    assert merged.work_seconds.max() < 2.5 * merged.work_seconds.mean()


def test_a_fork_and_a_join_start_chunks_so_that_the_towers_run_side_by_side():
    task = task_of(towers(layers=4), gpus(2), microbatches=1)
    split = split_of(task, np.array([0] * 5 + [1] * 6))
    assert split.candidate.stage_of == [0, 0, 1, 1]
    assert split.step_seconds < 0.6 * split_of(task, np.zeros(11, dtype=int)).step_seconds


def test_with_less_memory_fewer_micro_batches_are_under_way():
    graph, placement = towers(layers=4, saved_bytes=GIB // 4), np.array([0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1])
    ample, tight = (
        split_of(
            task_of(graph, gpus(node("a", 2, device_memory_bytes=size * GIB)), microbatches=8), placement
        )
        for size in (80, 5)
    )
    assert tight.fits
    assert tight.footprints[0].device_bytes < 5 * GIB * 0.93 - GIB < ample.footprints[0].device_bytes


def test_a_step_is_given_up_only_if_a_device_waits_longer_than_it_may():
    task, placement = task_of(towers(layers=4), gpus(2), microbatches=2), np.array([0] * 3 + [1] * 8)
    task.seconds(placement[None])
    step = (task.tables, task.chunks, task.chunks.of_group[len(placement) - 1] + 1, task.rule, NO_PASSES)
    busy = 2 * (task.chunks.devices[:, FORWARD] + task.chunks.devices[:, BACKWARD])
    assert play(*step, play(*step) - busy) == play(*step)
    assert play(*step, 0.9 * play(*step) - busy) == np.inf


@pytest.mark.parametrize(("fixed", "lengths"), [(0, [6, 6, 6]), (9, [8, 6, 4])])
def test_levelling_passes_load_through_a_device_between_but_not_over_a_fixed_border(fixed, lengths):
    task = task_of(towers(layers=9), gpus(3))
    border_table, trial = moves.borders_of(task), np.repeat([0, 1, 2], [9, 6, 6])
    excess = np.array([2.0, 0.0, -2.0]) * task.work_seconds[1, 0]
    scratch = np.zeros(len(trial) + 1, dtype=int), excess, fixed, np.zeros((2, 3), dtype=int)
    levelling.level(task.tables, border_table, trial, *scratch, moves.stream(np.random.default_rng(0)))
    assert np.bincount(trial[1:-2]).tolist() == lengths


@pytest.mark.parametrize("settings", [FOR_IMITATION, FOR_SEARCH], ids=["imitation", "search"])
def test_refinement_finds_what_brute_force_finds(settings):
    rng, ratios = np.random.default_rng(0), []
    for task, _ in random_cases(12):
        task = replace(task.merged(6), fewest_devices=2)
        every = np.array(list(itertools.product(range(task.devices), repeat=task.groups.count)))
        result = refined(task, every[0], 3000, 0.02, rng, settings)
        assert result.step_seconds == task.seconds(result.placement[None], settings.rule_for(task))[0]
        ratios.append(result.step_seconds / task.seconds(every, settings.rule_for(task)).min())
    assert max(ratios) < 1.02
