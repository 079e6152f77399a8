"""A rank that fails, dies or hangs ends the others, and the message names it."""

import socket
import subprocess
import sys

import pytest

from autostage.api.documents.assignment import POD_IP_VARIABLE
from autostage.api.errors import UserError
from autostage.runtime.host.cores import CoreShare, core_shares
from tests.runtime import harness
from tests.runtime.harness import job


def misbehaving(how, rank=1, stages=3):
    settings = {"steps": 50, "peerTimeoutSeconds": 4}
    return job("faults:misbehaving", {"how": how, "rank": rank}, training=settings, stages=stages)


@pytest.mark.parametrize(
    ("how", "rank", "words"),
    [
        ("raise", 1, r"training failed at faults.py:\d+ .*KeyError: 'no such shard'"),
        ("die", 1, r"rank 1 \(stage 1, on local\) was killed by SIGKILL"),
        ("freeze", 2, r"rank 2 \(stage 2, on local\) has not answered for 4 s"),
        pytest.param(
            "freeze", 0, r"rank 0 \(stage 0, on local\) has not answered for 4 s", marks=pytest.mark.slow
        ),
        ("hang", 1, r"rank 1 \(stage 1, on local\) is stuck at faults.py:\d+ .*time.sleep"),
    ],
)
@pytest.mark.usefixtures("shared_trace")
@pytest.mark.quick_cases(3)
def test_the_launcher_reports_the_cause(how, rank, words, tmp_path):
    with pytest.raises(UserError, match=words):
        harness.train(misbehaving(how, rank), tmp_path)


@pytest.mark.slow
def test_a_pod_names_its_dead_peer_in_another_pod(tmp_path):
    assignment = misbehaving("die", stages=2)
    assignment.spec.training.peer_timeout_seconds = 120  # Two interpreters must start within it.
    with socket.create_server(("127.0.7.1", 0)) as probe:
        port = probe.getsockname()[1]
    update = {"plan": harness.plan_of(assignment), "rendezvous_host": "127.0.7.1", "rendezvous_port": port}
    (tmp_path / "job.json").write_text(assignment.model_copy(update=update).model_dump_json())
    pods = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "autostage.runtime.pod",
                "train",
                tmp_path / "job.json",
                "--pod",
                str(pod),
            ],
            env={POD_IP_VARIABLE: f"127.0.7.{pod + 1}", "GLOO_SOCKET_IFNAME": "lo"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for pod in range(2)
    ]
    try:
        errors = [pod.communicate(timeout=200)[1] for pod in pods]
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [1, 1]
    assert "rank 1 (stage 1, on local) has died" in errors[0]
    assert "Traceback" not in errors[0]


@pytest.mark.parametrize(
    ("ranks", "requested", "shares"),
    [
        (2, None, [CoreShare(2, [0, 1]), CoreShare(2, [4, 5])]),
        (2, 2.0, [CoreShare(2, [0, 1]), CoreShare(2, [4, 5])]),
        (1, 2.5, [CoreShare(2, None)]),
        (1, 0.5, [CoreShare(1, None)]),
        (5, None, [CoreShare(1, None)] * 5),
    ],
)
def test_cores_are_pinned_only_where_they_are_ours(ranks, requested, shares):
    assert core_shares(ranks, requested, [0, 1, 4, 5]) == shares


def test_a_lone_rank_that_freezes_is_ended(tmp_path):
    assignment = misbehaving("freeze", rank=0, stages=1)
    assignment.spec.training.stall_timeout_seconds, assignment.spec.training.peer_timeout_seconds = 2, 120
    with pytest.raises(UserError, match="no progress for 2 s"):
        harness.train(assignment, tmp_path)


def test_stage_times_show_the_slow_stage_and_not_the_one_that_waits(tmp_path):
    events = []
    harness.train(
        job("faults:slow_on_rank", {"rank": 1}, training={"steps": 8}, stages=2),
        tmp_path,
        observe=events.append,
    )
    first, second = [event for event in events if not isinstance(event, str)][-1].stage_seconds
    assert 0 < first < 0.15 and second >= 0.2
