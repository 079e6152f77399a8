"""The simulator, against textbook figures and a clock that advances in ticks."""

import random

import numpy as np
import pytest

from autostage.api.schedule.transfer_order import Pass
from autostage.placement.schedules.pass_order import PassOrder
from autostage.placement.schedules.table import chunk_stages, order
from autostage.placement.simulation import events
from autostage.placement.simulation.simulator import ChunkSeconds, Contention, StageSeconds, simulate


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 8), (3, 12)])
@pytest.mark.parametrize(
    ("schedule", "bubble"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 1 / 2), ("zero-bubble", 1 / 3)]
)
def test_the_simulator_gives_the_textbook_bubble(schedule, bubble, stages, microbatches):
    chunks = len(chunk_stages(schedule, stages))
    part = stages / chunks
    seconds = simulate(
        order(schedule, stages, microbatches),
        [ChunkSeconds(part, 2 * part, part)] * chunks,
        [StageSeconds()] * stages,
    )
    assert seconds == pytest.approx(3 * (microbatches + bubble * (stages - 1)))


def test_a_slow_link_carries_one_transfer_at_a_time():
    chunks = [ChunkSeconds(1, 1, output_transfer=10), ChunkSeconds(1, 1)]
    stages = [StageSeconds(before=100, after=200), StageSeconds(update=400)]
    last_arrival = 100 + 1 + 3 * 10
    assert simulate(order("gpipe", 2, 3), chunks, stages) == last_arrival + 1 + 3 + 1 + 200 + 400


def test_the_simulator_refuses_an_order_that_deadlocks():
    first, last = np.split(order("1f1b", 2, 1).passes, 2)
    with pytest.raises(ValueError, match="stage 0 never gets to 0B0"):
        simulate(PassOrder([first[::-1], last]), [ChunkSeconds(1, 1)] * 2, [StageSeconds()] * 2)


def test_slack_hides_a_slow_cut_for_one_more_micro_batch_in_flight():
    chunks = [ChunkSeconds(1, 2, output_transfer=1.5), ChunkSeconds(1, 2, gradient_transfer=1.5)]
    tight, eager = order("1f1b", 2, 100), order("1f1b", 2, 100, (1,))
    assert simulate(tight, chunks, [StageSeconds()] * 2) == pytest.approx(100 * 4.5, rel=0.02)
    assert simulate(eager, chunks, [StageSeconds()] * 2) == pytest.approx(100 * 3, rel=0.03)
    assert (tight.in_flight, eager.in_flight) == ([2, 1], [3, 1])


def test_the_gradient_exchange_overlaps_the_last_pass():
    def step(overlapped):
        return simulate(
            order("1f1b", 1, 2), [ChunkSeconds(1, 2)], [StageSeconds(after=1, overlapped=overlapped)]
        )

    assert (step(1.5), step(5)) == (7, 10)


def ticked(played, chunks, stages, ports, tick):
    """The same step on a clock that advances in small ticks. `ports` is keyed by channel."""
    queues = {channel: [] for channel in ports}
    arrived, left = {}, [list(passes) for passes in played.of_stages]
    busy_until, ending, now = [0.0] * len(stages), [None] * len(stages), 0.0
    while any(left) or any(ending) or any(queues.values()):
        for stage, passes in enumerate(left):
            if ending[stage] and now >= busy_until[stage]:
                chunk, kind, batch = ending[stage]
                ending[stage], to = None, chunk + (1 if kind == "F" else -1)
                if 0 <= to < len(chunks):
                    cost = chunks[chunk].output_transfer if kind == "F" else chunks[chunk].gradient_transfer
                    queues[kind, chunk].append([cost, Pass(to, kind, batch)])
                if not passes:
                    queues["X", stage].append([stages[stage].after, None])
            if passes and not ending[stage]:
                chunk, kind, _ = one = passes[0]
                if chunk == (0 if kind == "F" else len(chunks) - 1) or one in arrived:
                    ending[stage] = passes.pop(0)
                    busy_until[stage] = now + (
                        chunks[chunk].forward if kind == "F" else chunks[chunk].backward
                    )
                    if not passes:
                        queues["X", stage].append([stages[stage].overlapped, None])
        active = [channel for channel, queue in queues.items() if queue]
        for channel in active:
            loads = [sum(ports[other].get(port, 0) for other in active) for port in ports[channel]]
            queues[channel][0][0] -= tick / max(1, *loads)
            if queues[channel][0][0] <= 0:
                arrived[queues[channel].pop(0)[1]] = now
        now += tick
    return now


@pytest.mark.parametrize("seed", range(8))
def test_shared_ports_slow_traffic_as_a_ticking_clock_finds(seed):
    rng = random.Random(seed)
    schedule, count = rng.choice(["gpipe", "1f1b", "interleaved"]), rng.choice([2, 3])
    played, stages = order(schedule, count, 3), [StageSeconds(0, rng.random(), 0, 2 + rng.random())] * count
    chunks = [
        ChunkSeconds(rng.random(), rng.random(), 0, 2 * rng.random(), 2 * rng.random())
        for _ in chunk_stages(schedule, count)
    ]
    sides = {"F": len(chunks), "B": len(chunks), "X": count}
    ports = {
        (side, i): {max(rng.randrange(4), 2): rng.uniform(0.8, 1)}
        for side in sides
        for i in range(sides[side])
    }
    contention = Contention(*([ports[side, i] for i in range(sides[side])] for side in sides))
    shared = simulate(played, chunks, stages, contention)
    assert shared == pytest.approx(ticked(played, chunks, stages, ports, 0.002), rel=0.01)
    assert shared > simulate(played, chunks, stages)


def test_the_compiled_simulator_gives_the_interpreters_numbers(monkeypatch):
    rng = random.Random(0)
    chunks = [ChunkSeconds(*(rng.random() for _ in range(7))) for _ in range(4)]
    stages = [StageSeconds(*(rng.random() for _ in range(4))) for _ in range(4)]
    arguments = order("1f1b", 4, 9), chunks, stages, Contention(*[[{"nic": 0.7}] * 4] * 3)
    kernel = events.play
    monkeypatch.setattr(events, "play", lambda _, *rest: events._play(*rest))
    interpreted = simulate(*arguments)
    monkeypatch.setattr(events, "play", lambda _, *rest: kernel(float("inf"), *rest))
    assert simulate(*arguments) == interpreted
