"""How a profile replaces the roofline."""

import numpy as np
import pytest

from autostage import placement
from autostage.api.documents.profile import Profile, Timing
from autostage.api.hardware.topology import Node, Topology
from autostage.api.resources.job import JobSpec
from autostage.placement.costs.ops import OpTimes
from autostage.placement.hardware.cpu import cpu_device
from tests.placement.builders import transformer


def node(cores=1):
    return Node(name="a", free_devices=2, free_memory_bytes=2**36, cores_per_device=cores)


def profiled(op_module, **fields):
    """A graph with one op that is far slower than its shapes suggest."""
    graph = transformer(layers=8)
    index = next(index for index, op in enumerate(graph.ops) if op.module == op_module)
    graph.ops[index].timing = 0
    timing = Timing(samples=[2, 6], forward_seconds=[1, 5], backward_seconds=[2, 4])
    about = {"fingerprint": graph.fingerprint, "device": "cpu", "cores": 1, "precision": "fp32"}
    return graph, index, Profile(**about | fields, timings={0: timing}, update_seconds_per_byte=1e-7)


def test_measured_times_are_interpolated_and_the_other_ops_keep_their_estimates():
    graph, index, profile = profiled("blocks.0.up")
    times, estimates, core = OpTimes(graph, 1, [profile]), OpTimes(graph, 1), cpu_device(node())
    assert times.is_measured(core)
    assert times.update_seconds_per_byte(core) == 1e-7
    assert times.seconds(core, 3)[index] == pytest.approx([2, 2.5])
    assert times.seconds(core, 60)[index] == pytest.approx([50, 40], rel=0.05)
    assert np.delete(times.seconds(core, 3) - estimates.seconds(core, 3), index, 0) == pytest.approx(0)
    assert OpTimes(graph, 2, [profile]).seconds(core, 2)[index] == pytest.approx([0.5, 1], rel=1e-3)
    assert times.seconds(cpu_device(node(0.5)), 2)[index] == pytest.approx([2, 4])


@pytest.mark.parametrize(
    "other", [{"fingerprint": "other"}, {"cores": 4}, {"device": "NVIDIA-L4", "cores": 0}]
)
def test_a_profile_of_another_model_or_device_is_ignored(other):
    graph, _, profile = profiled("blocks.0.up", **other)
    times, core = OpTimes(graph, 1, [profile]), cpu_device(node())
    assert not times.is_measured(core)
    assert (times.seconds(core, 2) == OpTimes(graph, 1).seconds(core, 2)).all()


def test_the_cut_falls_between_two_ops_that_were_measured_to_be_slow():
    graph, index, profile = profiled("blocks.0.up")
    graph.ops[index + 5].timing = 0
    spec = JobSpec(
        entrypoint="a:b",
        training={"steps": 1, "globalBatchSize": 16},
        devices={"type": "cpu"},
        parallelism={"stages": 2, "microbatches": 8, "schedule": "1f1b"},
    )
    topology = Topology(device_type="cpu", nodes=[node()])
    estimated, measured = (placement.plan(graph, topology, spec, profiles=p) for p in ([], [profile]))
    assert (estimated.measured, measured.measured) == (False, True)
    assert index < measured.chunks[1].start <= index + 5 < estimated.chunks[1].start
