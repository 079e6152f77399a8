"""The stream schedule against brute force, and the code that follows it on stand-in and real streams."""

import random
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from autostage.runtime.compile import compiler, toolchain
from autostage.runtime.compile.streams import replay, runner
from autostage.runtime.compile.streams.schedule import schedule
from tests import gpus
from tests.runtime import harness
from tests.runtime.compile import stand_in_streams
from tests.runtime.compile.one_chunk import check_gradients
from tests.runtime.jobs import compiled_jobs


def random_ops(seed):
    draw = random.Random(seed)
    density, cheapness = draw.uniform(0.1, 0.6), draw.choice([0, 0.3, 0.7])
    dependencies = [[s for s in range(op) if draw.random() < density] for op in range(draw.randrange(11))]
    return dependencies, [draw.random() < cheapness for _ in dependencies]


def closure(sources):
    before = []
    for own in sources:
        before.append(set(own).union(*(before[source] for source in own)))
    return before


def enforced(tasks, without=None):
    """For each task, those that its stream and its waits make finish before it starts."""
    return closure(
        [t for t in range(at) if tasks[t].stream == task.stream or (t in task.waits and (at, t) != without)]
        for at, task in enumerate(tasks)
    )


def test_schedules_of_random_graphs():
    for seed in range(400):
        dependencies, cheap = random_ops(seed)
        tasks = schedule(dependencies, cheap)
        task_of = {op: at for at, task in enumerate(tasks) for op in task.ops}
        assert sorted(op for task in tasks for op in task.ops) == list(range(len(cheap)))
        assert all(task.ops == sorted(task.ops) for task in tasks)
        assert tasks[0].stream == tasks[-1].stream == 0
        assert all(cheap[op] for task in tasks for op in task.ops[1:])

        inner = range(1, len(tasks) - 1)
        read = [{0, *(task_of[s] for op in tasks[at].ops for s in dependencies[op])} - {at} for at in inner]
        needed = closure([[], *read, range(len(tasks) - 1)])
        assert enforced(tasks) == needed, f"seed {seed} loses a dependency, or adds one"
        for at, task in enumerate(tasks):
            assert all(enforced(tasks, (at, wait)) != needed for wait in task.waits), f"seed {seed}"

        # No fewer chains can cover tasks that are all independent of each other.
        streams = len({task.stream for task in tasks})
        assert streams == 1 or any(
            all(first not in needed[second] for first, second in combinations(group, 2))
            for group in combinations(inner, streams)
        ), f"seed {seed} needs fewer streams"


def test_cheap_ops_stay_with_the_op_that_feeds_them():
    tasks = schedule([[], [0], [1], [0], [3], [2, 4]], [False, False, True, False, True, True])
    assert [task.ops for task in tasks] == [[], [0], [1, 2], [3, 4], [5], []]
    assert sum(len(task.waits) for task in tasks) <= 3


def random_costs():
    """A `CostCounter` under which every other op of a small model is worth a stream."""
    draw = random.Random(0)
    counter = SimpleNamespace(cost=lambda op: SimpleNamespace(flops=draw.choice([0, 10**9]), bytes_moved=0))
    return lambda *_: counter


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(runner, "CostCounter", random_costs())
    stand_in = stand_in_streams.Cuda()
    monkeypatch.setattr(runner, "cuda", stand_in)
    monkeypatch.setattr(replay, "cuda", stand_in)
    monkeypatch.setattr(runner, "keep_for", stand_in.keep_for)
    return stand_in


def on_streams(body):
    return runner.MultiStreamSequence(body, runner.tasks_of(body, 4))


def replayed(body):
    assert replay.can_replay(body)
    return replay.CudaGraphReplay(body, on_streams(body), pytest.fail)


MODELS = [
    ("zoo:inception", {}),
    ("compiled_jobs:branches", {"width": 4}),
    *(("random_graphs:random_net", {"seed": seed}) for seed in range(2)),
]


@pytest.mark.parametrize(("entrypoint", "params"), MODELS, ids=str)
def test_real_models_keep_their_dependencies_and_lifetimes(entrypoint, params, cuda):
    check_gradients(entrypoint, params, lambda body: cuda.watching(on_streams(body)))
    assert not cuda.faults and len(cuda.used) > 1


def test_random_graphs_keep_each_tensor_for_the_streams_that_read_it(cuda):
    for seed in range(200):
        dependencies, cheap = random_ops(seed)
        graph, calls = torch.fx.Graph(), []
        batch = graph.placeholder("batch")
        for sources in dependencies:
            calls.append(graph.call_function(torch.cat, ([batch, *(calls[s] for s in sources[-3:])],)))
        graph.output(tuple(calls[::2]))
        tasks = schedule([sources[-3:] for sources in dependencies], cheap)
        function, given = (
            runner.MultiStreamSequence(SimpleNamespace(graph=graph, calls=calls), tasks),
            torch.rand(2),
        )
        torch.testing.assert_close(cuda.watching(function)(given), torch.fx.GraphModule({}, graph)(given))
        assert not cuda.faults, f"seed {seed}"
    assert len(cuda.used) > 100


def test_the_stand_in_notices_missing_waits_and_lifetimes(cuda, monkeypatch):
    monkeypatch.setattr(stand_in_streams.Stream, "wait_event", lambda *_: None)
    monkeypatch.setattr(runner, "keep_for", lambda *_: None)
    check_gradients(*MODELS[1], lambda body: cuda.watching(on_streams(body)))
    assert {"a dependency is lost", "memory may be reused while it is read"} <= cuda.faults


def test_replays_add_up_their_gradients_and_make_way_for_a_second_pass(cuda):
    check_gradients("compiled_jobs:normalised", {}, replayed, together=2)
    assert cuda.replays == 1 + 3


@pytest.mark.parametrize("speedup", [on_streams, pytest.param(replayed, marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize(("entrypoint", "params"), MODELS, ids=str)
@gpus.in_process
def test_gradients_on_cuda(entrypoint, params, speedup):
    runner.CostCounter = random_costs()
    check_gradients(entrypoint, params, speedup, "cuda", together=2)


def wide_branches():
    if torch.version.cuda is None:  # The stand-in has no Triton, and runs the compiler's graphs op by op.
        compiler.BACKEND, toolchain.find_spec = "aot_eager", lambda _: True
    return compiled_jobs.branches(width=512)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pins", "compiled", "streams"),
    [
        ({}, True, True),
        ({"stages": 2, "schedule": "1f1b"}, True, False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ({}, False, True),
                ({}, True, False),
                ({"replicas": 2}, True, False),
                ({"replicas": 2}, True, True),
                ({"stages": 2, "schedule": "1f1b"}, False, True),
                ({"stages": 2, "schedule": "1f1b"}, True, True),
            ]
        ),
    ],
    ids=str,
)
def test_training_on_gpus(pins, compiled, streams, tmp_path):
    settings = {"compile": compiled, "globalBatchSize": 32}
    assignment = harness.job(
        "tests.runtime.compile.test_streams:wide_branches",
        training=settings,
        device="gpu",
        microbatches=2,
        streams=streams,
        **pins,
    )
    plan = harness.plan_of(assignment)
    assert (plan.compiled, plan.streams) == (compiled, streams)
    harness.check(assignment, tmp_path, plan)
