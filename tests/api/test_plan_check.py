"""The checker accepts every legal order of passes, and names the fault in any other."""

import random
from contextlib import nullcontext
from itertools import product

import pytest

from autostage.api.documents.plan import Source
from autostage.api.errors import UserError
from autostage.api.schedule.plan_check import check
from autostage.api.schedule.transfer_order import Pass, Transfer, passes_of
from tests.runtime.parallel.branched_plans import plan_from


def tangle(seed):
    draw = random.Random(seed)
    chunks, stages = draw.randrange(1, 10), draw.randrange(1, 5)
    return plan_from(
        range(chunks + 1),
        [0, *draw.choices(range(stages), k=chunks - 1)],
        [draw.sample(range(chunk), draw.randrange(min(chunk, 3) + 1)) for chunk in range(chunks)],
        draw,
        stages,
        microbatches=draw.randrange(1, 5),
        schedule=draw.choice(["1f1b", "zero-bubble"]),
    )


def diamond():
    """Chunk 0 feeds 1 and 2, which feed 3. The first and the last share stage 0."""
    plan = plan_from(range(5), [0, 1, 2, 0], [[], [0], [0], [1, 2]], random.Random(0), 3, microbatches=2)
    plan.stages[0].actions = "0F0 0F1 3F0 3B0 3F1 3B1 0B0 0B1".split()  # noqa: SIM905
    for chunk in (1, 2):
        plan.stages[chunk].actions = [f"{chunk}{one}" for one in ("F0", "F1", "B0", "B1")]
    return plan


def test_any_legal_order_of_passes_is_proved():
    for plan in map(tangle, range(200)):
        crossings = sum(plan.chunks[s.chunk].stage != c.stage for c in plan.chunks for s in c.sources)
        posted = sum(isinstance(step, Transfer) for steps in check(plan) for step in steps)
        assert posted == 4 * crossings * plan.microbatches  # both ways, at both ends


@pytest.mark.parametrize(
    ("actions", "fault"),
    [
        ("0F0 0F1 3F0 3B0 3F1 3B1 0B0", "chunk 0 has 1 passes of kind B, not 2"),
        ("0F0 0F0 3F0 3B0 3F1 3B1 0B0 0B1", "0F0 where 0F1 is due"),
        ("0F1 0F0 3F0 3B0 3F1 3B1 0B0 0B1", "0F1 where 0F0 is due"),
        ("0F0 0F1 3B0 3F0 3F1 3B1 0B0 0B1", "3B0 before 3F0"),
        ("0F0 0F1 3F0 3I0 3W0 3F1 3I1 3W1 0B0 0B1", "chunk 3 has 0 passes of kind B"),
        ("0F0 0F1 1F0", "does not hold chunk 1"),
        ("0F0 9F0", "does not hold chunk 9"),
        ("0F0 3F0 3B0 0B0 0F1 3F1 3B1 0B1", r"wait for each other for good \(stage 0 at 0B0, stage 1 at 1F1"),
    ],
)
def test_a_wrong_list_of_passes_is_refused(actions, fault):
    plan = diamond()
    plan.stages[0].actions = actions.split()
    with pytest.raises(UserError, match=fault):
        check(plan)


@pytest.mark.parametrize(
    ("index", "change", "fault"),
    [
        (0, {"stage": 1}, "first chunk is not on stage 0"),
        (1, {"stage": 3}, "stage 3, which does not exist"),
        (2, {"start": 1}, "does not go on from op 2"),
        (1, {"sources": [Source(chunk=2)]}, "not distinct earlier chunks"),
    ],
)
def test_wrong_chunks_are_refused(index, change, fault):
    plan = diamond()
    plan.chunks[index] = plan.chunks[index].model_copy(update=change)
    with pytest.raises(UserError, match=fault):
        check(plan)


@pytest.mark.parametrize(
    ("stage", "moved", "to", "fault"),
    [
        (0, Transfer(0, 1, 0), 0, "sends the values of micro-batch 0 from chunk 0 to 1 without having"),
        (1, Transfer(0, 1, 0), 99, "runs 1F0 without the values of micro-batch 0"),
        (1, Transfer(1, 0, 1), None, "left with the gradients of micro-batch 1 from chunk 1 to 0"),
        (1, Transfer(0, 1, 1), 0, "stages 0 and 1 post their transfers in different orders"),
        (1, Pass(1, "B", 1), None, "other passes"),
    ],
)
def test_a_misplaced_step_is_refused(stage, moved, to, fault):
    order = check(diamond())
    order[stage].remove(moved)
    if to is not None:
        order[stage].insert(to, moved)
    with pytest.raises(UserError, match=fault):
        check(diamond(), order)


def test_a_ring_of_waits_is_found_though_each_pair_agrees():
    """Each of three stages sends to the next and receives from the one before, in either order."""
    sources = [[], [], [], [0], [1], [2]]
    plan = plan_from(range(7), [0, 1, 2, 1, 2, 0], sources, random.Random(0), 3, microbatches=1)
    for stage, (first, second) in zip(plan.stages, [(0, 5), (1, 3), (2, 4)], strict=True):
        stage.actions = [f"{first}F0", f"{second}F0", f"{second}B0", f"{first}B0"]
    for sends_first in product([True, False], repeat=3):
        order = []
        for stage, second in enumerate([5, 3, 4]):
            values = [Transfer(stage, stage + 3, 0), Transfer(second - 3, second, 0)]
            gradients = sorted([Transfer(stage + 3, stage, 0), Transfer(second, second - 3, 0)])
            values = values if sends_first[stage] else values[::-1]
            passes = passes_of(plan)[stage]
            order.append([passes[0], *values, *passes[1:3], *gradients, passes[3]])
        with pytest.raises(UserError, match="deadlock") if len(set(sends_first)) == 1 else nullcontext():
            check(plan, order)
