"""The scheduling benchmark's two sides, on cases that can be worked out by hand."""

from dataclasses import dataclass
from statistics import mean
from types import SimpleNamespace

import numpy as np
import pytest

from autostage.operator.accounting.allocation import SizeOption
from benchmarks.scheduling.elastic import Replay
from benchmarks.scheduling.fixed import best_sizes, completion_seconds
from benchmarks.scheduling.speeds import GPUS, NODE_GPUS, NODES
from benchmarks.scheduling.workload import START_SECONDS, STOP_SECONDS, Job, workload

_EVERYWHERE = SimpleNamespace(counts=lambda _: np.full(NODES, NODE_GPUS))


@dataclass(frozen=True)
class Linear:
    """A step takes one GPU-second at any of its sizes."""

    sizes: tuple
    least_gpu_seconds = 1

    @property
    def packed(self):
        return {size: 1 / size for size in self.sizes}

    @property
    def curve(self):
        return SimpleNamespace(
            eligible=_EVERYWHERE, options=lambda _: [SizeOption(*o) for o in self.packed.items()]
        )

    def step_seconds(self, devices_by_node):
        return 1 / sum(devices_by_node)


def rigid(number, gpus, arrival, seconds):
    return Job(number, "a", Linear((gpus,)), arrival, gpus * (seconds - START_SECONDS))


@pytest.mark.parametrize(("seconds", "waited"), [(500, 0), (5000, 1998)])
def test_both_sides_backfill_only_what_ends_in_time(seconds, waited):
    jobs = [rigid(0, 48, 0, 1000), rigid(1, GPUS, 1, 1000), rigid(2, 16, 2, seconds)]
    expected = pytest.approx(sorted([1000, 1999, seconds + waited]))
    assert sorted(completion_seconds(jobs, best_sizes(jobs))) == expected
    assert sorted(Replay(jobs).completion_seconds) == expected


def test_the_baseline_gets_the_size_that_suits_the_workload():
    model = Linear((8, GPUS))
    assert best_sizes([Job(0, "a", model, 0, 1e5)]) == {model: GPUS}
    assert best_sizes([Job(number, "a", model, 0, 100) for number in range(8)]) == {model: 8}


def test_a_resize_costs_its_stop_and_its_start():
    steps = 1e6
    replay = Replay([rigid(0, 32, 0, 1000), Job(1, "a", Linear((32, GPUS)), 1, steps)])
    done = 32 * (1000 - 1 - START_SECONDS)
    end = 1000 + STOP_SECONDS + START_SECONDS + (steps - done) / GPUS
    assert replay.interruptions == 1
    assert replay.completion_seconds == pytest.approx([1000, end - 1])


def test_a_workload_has_the_load_that_was_asked_for():
    jobs = workload([Linear((1,))], 2000, 0.8, seed=0)
    assert mean(job.steps for job in jobs) * len(jobs) / jobs[-1].arrival / GPUS == pytest.approx(
        0.8, rel=0.01
    )
