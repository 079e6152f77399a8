"""Under NCCL's blocking rules, the ranks' transfers cannot deadlock and cost what the planner expects."""

import random
from collections import defaultdict, deque

import pytest

from autostage.api.documents.plan import Chunk, PassSeconds, Plan, Stage
from autostage.api.resources.job import SCHEDULES
from autostage.api.schedule.plan_check import check
from autostage.api.schedule.transfer_order import Transfer
from autostage.placement.schedules.table import chunk_stages, order
from autostage.placement.simulation.simulator import ChunkSeconds, StageSeconds, simulate


def plan_with(played, schedule, seconds):
    owners = chunk_stages(schedule, len(played.of_stages))
    return Plan.model_construct(
        schedule=schedule,
        microbatches=1 + max(one.microbatch for one in played.of_stages[0]),
        chunks=[
            Chunk(stage=stage, start=index, stop=index + 1, seconds=PassSeconds(**one._asdict()))
            for index, (stage, one) in enumerate(zip(owners, seconds, strict=True))
        ],
        stages=[Stage.model_construct(actions=actions) for actions in played.actions],
    )


def under_nccl(plan):
    """A transfer waits for both ends' earlier passes, and for the pair's earlier transfers."""
    left = [deque(actions) for actions in check(plan)]
    clock, posted, arrived, pair_free = [0.0] * len(left), defaultdict(deque), {}, defaultdict(float)
    while before := sum(map(len, left)):
        for stage, actions in enumerate(left):
            while actions:
                (chunk, kind, batch), message = actions[0], actions[0]
                step, seconds = 1 if kind == "F" else -1, plan.chunks[chunk].seconds
                if isinstance(message, Transfer):
                    (peer,) = {plan.chunks[end].stage for end in message[:2]} - {stage}
                    posted[stage, peer].append((message, clock[stage]))
                elif kind == "W":
                    clock[stage] += seconds.weight_gradients
                elif 0 <= chunk - step < len(plan.chunks) and (chunk - step, chunk, batch) not in arrived:
                    break
                else:
                    work = seconds.forward if kind == "F" else seconds.backward
                    start = max(clock[stage], arrived.get((chunk - step, chunk, batch), 0))
                    clock[stage] = start + work - (kind == "I") * seconds.weight_gradients
                actions.popleft()
        matched = 0
        for one, other in list(posted):
            while one < other and posted[one, other] and posted[other, one]:
                (message, here), (same, there) = posted[one, other].popleft(), posted[other, one].popleft()
                assert message == same
                seconds = plan.chunks[message[0]].seconds
                transfer = seconds.output_transfer if message[1] > message[0] else seconds.gradient_transfer
                arrived[message] = pair_free[one, other] = max(here, there, pair_free[one, other]) + transfer
                matched += 1
        assert matched or sum(map(len, left)) < before, "deadlock"
    return max(clock)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_timing_deadlocks(schedule):
    rng = random.Random(0)
    for _ in range(40):
        stages = rng.randrange(2, 6)
        played = order(
            schedule, stages, rng.randrange(1, 12), tuple(rng.randrange(3) for _ in range(stages - 1))
        )
        seconds = [
            ChunkSeconds(rng.choice([0, 1, 5]), 2 * scale, scale, *rng.choices([0, 0.5, 9], k=2))
            for scale in rng.choices([0, 1, 3], k=len(chunk_stages(schedule, stages)))
        ]
        simulated = simulate(played, seconds, [StageSeconds()] * stages)
        assert under_nccl(plan_with(played, schedule, seconds)) >= simulated - 1e-9


@pytest.mark.parametrize(("schedule", "slack"), [("gpipe", 0), ("1f1b", 0), ("1f1b", 1), ("zero-bubble", 1)])
def test_transfers_overlap_with_passes_as_simulated(schedule, slack):
    played, seconds = order(schedule, 4, 32, (slack,) * 3), [ChunkSeconds(1, 2, 1, 1, 1)] * 4
    simulated = simulate(played, seconds, [StageSeconds()] * 4)
    assert under_nccl(plan_with(played, schedule, seconds)) == pytest.approx(simulated, rel=0.02)
