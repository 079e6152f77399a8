"""Whatever the graph, the cluster and the pins, a plan is one that the runtime can execute there."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from autostage.api.documents.plan import Plan
from autostage.api.errors import UserError
from autostage.api.resources.job import SCHEDULES
from autostage.api.schedule.plan_check import check
from autostage.placement import DoesNotFit, plan
from autostage.placement.candidates.problem import Problem
from autostage.placement.costs.chain import reordered
from autostage.placement.schedules.table import chunk_stages, order, slack_in
from tests.placement.builders import A100, GIB, gpus, job, node, random_graph, transformer


def random_case(rng):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.25 else None

    if rng.random() < 0.5:
        graph = random_graph(rng, rng.randrange(2, 30))
    else:
        graph = transformer(rng.randrange(1, 24), rng.choice([64, 2048]), tied=rng.random() < 0.5)
    graph.whole_weights_reason = None if rng.random() < 0.9 else "a hook"
    graph.min_micro_batch_size = sometimes(2) or 1
    graph.uneven_replicas = len(graph.ops) % 2 == 0
    kind = rng.choice(["cpu", "gpu"])
    nodes = [
        node(
            f"n{index}",
            rng.randrange(6),
            rng.choice([A100, "Tesla-T4"]),
            device_memory_bytes=rng.choice([None, 2 * GIB, 4 * GIB]),
            free_memory_bytes=rng.choice([3, 12, 100]) * GIB,
            free_pods=sometimes(0, 1, 2),
            pod_memory_bytes=sometimes(GIB) or 0,
        )
        for index in range(rng.randrange(1, 6))
    ]
    topology = gpus(*nodes, single_node=rng.random() < 0.2).model_copy(update={"device_type": kind})
    fewest = rng.randrange(1, 5)
    spec = job(
        (fewest, fewest + rng.randrange(5)),
        rng.choice([7, 12, 16, 24]),
        kind,
        sometimes(1, 2),
        stages=sometimes(1, 2, 3),
        replicas=sometimes(1, 2),
        tensor=sometimes(1, 2),
        microbatches=sometimes(1, 2, 4),
        schedule=sometimes(*SCHEDULES),
        sharded=sometimes(True, False),
        recompute=sometimes(True, False),
        podLayout=sometimes("PerStage", "PerNode"),
    )
    return graph, topology, spec


def check_pins(found, graph, spec):
    pins, stages = spec.parallelism, len(found.stages)
    assert spec.devices.min <= found.devices <= spec.max_devices
    assert sum(found.pass_sizes) == spec.training.global_batch_size
    assert spec.training.micro_batch_size in (None, found.micro_batch_size)
    assert pins.stages in (None, stages)
    for name in ("replicas", "tensor", "microbatches", "sharded"):
        assert getattr(pins, name) in (None, getattr(found, name))
    assert all(pins.recompute in (None, stage.recompute) for stage in found.stages)
    assert found.schedule == "1f1b" if stages == 1 else pins.schedule in (None, found.schedule)
    if found.replica_sizes:
        assert stages == found.tensor == 1 and not (pins.replicas or spec.training.micro_batch_size)
        assert min(found.replica_sizes) == found.micro_batch_size >= graph.min_micro_batch_size
    if found.sharded:
        assert found.replicas > 1 and not graph.whole_weights_reason and found.schedule in ("gpipe", "1f1b")
    if found.schedule == "zero-bubble":
        assert not any(stage.recompute for stage in found.stages)
    if found.tensor > 1:
        assert (
            graph.tensor_blocks and not graph.whole_weights_reason and graph.tensor_limit % found.tensor == 0
        )
    if stages * found.tensor > 1:
        assert found.micro_batch_size >= graph.min_micro_batch_size


def check_chain(found, graph):
    stages = len(found.stages)
    assert [chunk.stage for chunk in found.chunks] == chunk_stages(found.schedule, stages)
    actions = [stage.actions for stage in found.stages]
    assert (
        actions
        == order(found.schedule, stages, found.microbatches, slack_in(found.schedule, actions)).actions
    )
    for chunk in found.chunks:
        assert any(op.flops[1] or op.bytes_moved[1] for op in graph.ops[chunk.start : chunk.stop])


def check_chunks(found, graph):
    graph = reordered(graph, found.op_order) if found.op_order else graph
    if found.branched:
        check(found)
    else:
        check_chain(found, graph)
    assert (found.chunks[0].start, found.chunks[-1].stop) == (0, len(graph.ops))
    for before, after in pairwise(found.chunks):
        last, first = graph.ops[before.stop - 1], graph.ops[after.start]
        assert before.stop == after.start and last.cut_after
        assert found.tensor == 1 or last.tensor_block is None or last.tensor_block != first.tensor_block
    assert found.step_seconds >= max(stage.busy_seconds for stage in found.stages) * 0.999


def check_pods(found, topology, pod_layout):
    assert sorted(rank for pod in found.pods for rank in pod.ranks) == list(range(found.devices))
    assert found.pods[0].ranks[0] == 0
    assert max(Counter((pod.node, pod.stage) for pod in found.pods).values()) == 1
    assert not topology.single_node or len({pod.node for pod in found.pods}) == 1
    assert all(0 < stage.peak_memory_bytes <= stage.required_memory_bytes for stage in found.stages)
    for machine in topology.nodes:
        pods = [pod for pod in found.pods if pod.node == machine.name]
        assert sum(len(pod.ranks) for pod in pods) <= machine.free_devices
        assert sum(pod.memory_bytes + machine.pod_memory_bytes for pod in pods) <= machine.free_memory_bytes
        assert machine.free_pods is None or len(pods) <= machine.free_pods
        for pod in pods:
            stages = {found.dims.position(rank).stage for rank in pod.ranks}
            assert min(stages) == pod.stage and (len(stages) == 1 or len(pods) == 1)
            assert len(stages) == 1 or pod_layout != "PerStage"
            assert len(pods) == 1 or pod_layout != "PerNode"
            assert len(pod.ranks) % found.tensor == 0 and machine.name in found.stages[pod.stage].nodes
            peak_bytes = 0 if found.replica_sizes else found.stages[pod.stage].peak_memory_bytes
            assert peak_bytes < (machine.device_memory_bytes or 100 * GIB)


@pytest.mark.parametrize("count", [40, pytest.param(120, marks=pytest.mark.slow)])
def test_random_jobs(count):
    outcomes = Counter()
    for seed in range(count):
        graph, topology, spec = random_case(random.Random(seed))
        try:
            found = plan(graph, topology, spec)
        except UserError as refusal:
            outcomes[type(refusal)] += 1
            continue
        outcomes[found.schedule] += 1
        check_pins(found, graph, spec)
        check_chunks(found, graph)
        check_pods(found, topology, spec.parallelism.pod_layout)
        again = Problem(graph, topology, "fp32").split_of(found)
        assert again.fits and again.step_seconds == found.step_seconds >= found.lower_bound_seconds > 0
        if seed % 5 == 0:
            topology.nodes.reverse()
            assert plan(graph, topology, spec) == Plan.from_json(found.model_dump_json())
    expected = (*SCHEDULES, UserError, DoesNotFit) if count > 100 else ("1f1b", UserError)
    assert all(outcomes[outcome] >= 1 for outcome in expected), outcomes
