"""Each schedule's order of passes, against a topological sort of what the passes wait for."""

import random
import re
from graphlib import TopologicalSorter
from itertools import pairwise, product
from pathlib import Path

import pytest

from autostage.api.errors import UserError
from autostage.api.manifests.cel import check_spec
from autostage.api.resources.job import SCHEDULES, Parallelism
from autostage.api.schedule.transfer_order import Pass
from autostage.placement.schedules.table import SCHEDULE_TRAITS, chunk_stages, order, slack_in
from tests.placement.builders import job


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_order_is_complete_and_free_of_deadlock(schedule):
    rng = random.Random(0)
    for stages, microbatches in product(range(2, 9), range(1, 19)):
        owners = chunk_stages(schedule, stages)
        slack = tuple(rng.randrange(3) for _ in range(stages - 1)) if rng.random() < 0.5 else ()
        played = order(schedule, stages, microbatches, slack)
        assert (
            order(schedule, stages, microbatches, slack_in(schedule, played.actions)).actions
            == played.actions
        )
        waits = TopologicalSorter()
        for stage, passes in enumerate(played.of_stages):
            kinds = "FIW" if SCHEDULE_TRAITS[schedule].splits_backward and stage else "FB"
            chunks = [chunk for chunk, owner in enumerate(owners) if owner == stage]
            assert len(passes) == len(chunks) * len(kinds) * microbatches
            for chunk, kind in product(chunks, kinds):
                assert [one.microbatch for one in passes if one[:2] == (chunk, kind)] == list(
                    range(microbatches)
                )
            for earlier, later in pairwise(one._replace(kind=one.kind.replace("I", "B")) for one in passes):
                waits.add(later, earlier)
        for microbatch in range(microbatches):
            there = [Pass(chunk, "F", microbatch) for chunk in range(len(owners))]
            back = [one._replace(kind="B") for one in reversed(there)]
            for earlier, later in pairwise(there + back):
                waits.add(later, earlier)
            for one in back:
                waits.add(one._replace(kind="W"), one)
        waits.prepare()


def _is_valid(schedule, **pins):
    spec = job(4, 8).model_copy(
        update={"parallelism": Parallelism.model_construct(schedule=schedule, **pins)}
    )
    try:
        check_spec(spec)
    except UserError:
        return False
    return True


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rules_of_the_api_agree_with_the_traits(schedule):
    traits = SCHEDULE_TRAITS[schedule]
    assert _is_valid(schedule, sharded=True) == traits.can_shard
    assert _is_valid(schedule, recompute=True) != traits.splits_backward


def test_the_manual_has_a_row_for_each_schedule():
    page = (Path(__file__).parents[3] / "docs/train/plans.md").read_text()
    table = page.partition("\n| `schedule` |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE)) == sorted(SCHEDULES)


def test_one_stage_accumulates_gradients():
    assert order("1f1b", 1, 2).actions == [["0F0", "0B0", "0F1", "0B1"]]


def test_activations_in_flight():
    assert order("gpipe", 4, 8).in_flight == [8, 8, 8, 8]
    assert order("1f1b", 4, 8).in_flight == [4, 3, 2, 1]
    assert order("1f1b", 4, 2).in_flight == [2, 2, 2, 1]
    assert order("zero-bubble", 4, 8).in_flight == [4, 4, 4, 4]
