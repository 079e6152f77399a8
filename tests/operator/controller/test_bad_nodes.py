"""Faults of nodes, with the clock that a live cluster lacks."""

from datetime import UTC, datetime, timedelta

import pytest

from autostage.api.hardware.node_faults import Fault, NodeFaults
from autostage.operator.kube.client import NODES
from autostage.operator.lifecycle.bad_nodes import FREE_FAULTS, FREE_LINK_FAULTS
from autostage.operator.nodes.quarantine import with_fault
from tests.operator.fixtures import exited

A1, A4 = ("A100", 1), ("A100", 4)
XID = exited(1, {"reason": "BadNode", "message": "Xid 79"})
NO_DRIVER = exited(128, "nvidia-container-cli: initialization error: nvml error", reason="StartError")
NO_DEVICE = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices"}
START = datetime(2030, 1, 1, tzinfo=UTC)


def fail(world, name, status):
    """Returns the nodes that it was on."""
    pods = world.pods_of(name)
    for pod in pods:
        world.put(pod | {"status": status})
    world.settle()
    world.advance(61)
    return {pod["spec"]["nodeName"] for pod in pods}


@pytest.mark.parametrize("status", [XID, NO_DRIVER, NO_DEVICE], ids=["reported", "runtime", "plugin"])
def test_a_job_remembers_every_bad_node_and_waits_for_a_good_one(miniature, status):
    world = miniature(A1, A1, A1)
    world.submit("a/holder", 1, output={"discard": True})
    world.submit("b/job", 1, backoffLimit=0)
    bad = fail(world, "b/job", status) | fail(world, "b/job", status)
    assert (len(bad), world.reason("b/job")) == (2, "InsufficientDevices")
    world.restart()
    world.delete("a/holder")
    world.advance(20, ticks=2)
    job = world.job("b/job").status
    assert (job.phase, job.failures) == ("Running", 0) and bad.isdisjoint(job.plan.devices_by_node)


def test_a_job_with_one_node_tries_it_again_for_free(miniature):
    world = miniature(A4)
    world.submit("a/job", 1, backoffLimit=0)
    for _ in range(FREE_FAULTS + 1):
        assert fail(world, "a/job", XID) == {"n0"}
        world.advance(10)  # It gets further each time.
    assert world.sizes() == {"job": 1}


def test_a_job_that_blames_every_node_fails_in_the_end_and_closes_none_to_others(miniature):
    world = miniature(*[A1] * (FREE_FAULTS + 1))
    world.submit("a/liar", 1, backoffLimit=0)
    for _ in range(FREE_FAULTS + 1):
        fail(world, "a/liar", XID)
    assert world.job("a/liar").status.condition("Failed").reason == "BackoffLimitExceeded"
    world.submit("b/job", FREE_FAULTS)
    assert world.sizes() == {"job": FREE_FAULTS}


def test_a_broken_link_moves_the_gang_and_is_free_a_few_times(miniature):
    world = miniature(A1, A1, A1, A1)
    world.submit("a/job", 2, backoffLimit=0)
    lost = exited(1, {"reason": "PeerLost", "message": "the link to a peer broke"})
    nodes = [fail(world, "a/job", lost) for _ in range(FREE_LINK_FAULTS)]
    assert nodes[0].isdisjoint(nodes[1]) and world.sizes() == {"job": 2}
    fail(world, "a/job", lost)
    assert world.job("a/job").status.phase == "Failed"


def test_repeating_the_steps_since_a_checkpoint_is_not_getting_further(miniature):
    world = miniature(A1, A1)
    world.submit("a/job", 2, backoffLimit=0)
    for _ in range(FREE_LINK_FAULTS + 1):
        world.steps.clear()
        world.advance(10, ticks=2)
        fail(world, "a/job", exited(1, {"reason": "PeerLost", "message": "rank 1 is stuck"}))
    assert world.job("a/job").status.phase == "Failed"


def test_two_jobs_that_find_no_gpu_anywhere_end_and_leave_the_cluster_open(miniature):
    world = miniature(A4, A4, A4)
    for name in ("a/job", "b/job"):
        world.submit(name, 1, backoffLimit=0)
    for _ in range(60):
        for name in ("a/job", "b/job"):
            for pod in world.pods_of(name):
                world.put(pod | {"status": exited(1, {"reason": "NoGPU", "message": "none"})})
        world.settle()
        world.advance(60)
        assert len(world.admission.cluster.node_table.closed_to("c", world.now)) < 3
    assert {job.status.phase for job in world.jobs()} == {"Failed"}


def closures(*faults):
    """Each fault is (minute, tenant, job). Gives (tenant, minutes) for each that closes the node."""
    record, found = NodeFaults(), []
    for minute, tenant, job in faults:
        fault = Fault(
            tenant=tenant,
            namespace=tenant[0],
            job=job,
            reason="BadNode",
            time=START + timedelta(minutes=minute),
        )
        record, closure = with_fault(record, fault, 600)
        found += [(closure.tenant, (closure.until - fault.time).total_seconds() / 60)] if closure else []
    return found


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([(0, "a", "1"), (1, "a", "1")], []),
        ([(0, "a", "1"), (1, "another queue of a", "2")], []),
        ([(0, "a", "1"), (2000, "b", "2")], []),
        ([(0, "a", "1"), (1, "a", "2"), (2, "a", "3"), (20, "a", "4")], [("a", 10), ("a", 20)]),
        ([(0, "a", "1"), (1, "b", "2"), (20, "a", "3")], [(None, 10)]),
        ([(0, "a", "1"), (1, "b", "2"), (20, "a", "3"), (21, "c", "4")], [(None, 10), (None, 20)]),
        ([(0, "a", "1"), (1, "b", "2"), (2000, "a", "3"), (2001, "b", "4")], [(None, 10), (None, 10)]),
    ],
)
def test_whose_faults_close_a_node_to_whom(faults, expected):
    assert closures(*faults) == expected


def test_a_closed_node_opens_by_itself(miniature):
    world = miniature(A4)
    for name in ("a/job", "b/job"):
        world.submit(name, 1)
    for name in ("a/job", "b/job"):
        fail(world, name, XID)
    world.submit("c/late", 1)
    assert world.reason("c/late") == "InsufficientDevices"
    world.advance(600, ticks=3)
    assert world.job("c/late").status.phase == "Running"


def set_silent(world, name, silent):
    node = world.objects[NODES, ("", name)]
    since = datetime.fromtimestamp(world.now, UTC).isoformat()
    ready = {"type": "Ready", "status": "Unknown" if silent else "True", "lastTransitionTime": since}
    world.put(node | {"status": node["status"] | {"conditions": [ready]}})
    world.settle()


def test_nodes_that_fall_silent_together_are_waited_for_and_one_that_stays_so_is_not(miniature):
    world = miniature(A1, A1, A1, A1)
    world.submit("a/job", 3)
    world.advance(600)
    first, *others = world.job("a/job").status.plan.devices_by_node
    for name in (first, *others):
        set_silent(world, name, True)
    world.advance(1200, ticks=20)
    for name in others:
        set_silent(world, name, False)
        world.advance(30)
        assert (world.sizes(), world.job("a/job").status.attempt) == ({"job": 3}, 1)
    world.advance(300, ticks=10)
    status = world.job("a/job").status
    assert (status.phase, status.last_failure.reason) == ("Running", "NodeLost")
    assert first not in status.plan.devices_by_node
