"""A probe's time has a limit, whatever the links and however many ranks there are."""

import json
import os
import socket
import subprocess
import sys

import pytest

from autostage.api.documents.assignment import POD_IP_VARIABLE
from autostage.api.probe import ProbeAssignment, ProbeGang, ProbePod, ProbeResult
from autostage.runtime.probing.sampling import trials_of
from autostage.runtime.probing.sizing import measure_link
from tests import gpus
from tests.probing import racks


@pytest.mark.parametrize(
    ("rate", "latency"), [(50e6 / 8, 2e-4), (50e6 / 8, 0.03), (1e9, 1e-4), (25e9, 1e-5), (450e9, 5e-6)]
)
@pytest.mark.parametrize("hiccup_at", [None, 1, 4, 7, 9, 14])
def test_a_known_link_is_recovered_in_bounded_time(rate, latency, hiccup_at):
    spent = []

    def clock(size, calls):
        spent.append(calls * (latency + size / rate) + 0.3 * (len(spent) == hiccup_at))
        return spent[-1] / calls

    reading = measure_link(clock, 1.0, 2**28)
    assert reading.call_seconds == pytest.approx(latency, rel=0.01)
    assert reading.size_bytes / reading.transfer_seconds == pytest.approx(rate, rel=0.01)
    assert sum(spent) < 1.5 + 70 * latency


def test_thousands_of_ranks_get_a_few_trials_of_every_kind():
    pods = [pod for zone in "abc" for pod in racks(*[40] * 10, zone=zone, ranks=4) for _ in range(2)]
    gang = ProbeGang(pods=pods)
    trials, by_rank = trials_of(gang), gang.pods_by_rank()
    assert len(trials) <= 17 and max(len(trial.ranks) for trial in trials) <= 32
    assert {trial.span for trial in trials} == {"pod", "node", "rack", "racks", "zones"}
    for trial in trials:
        members = [by_rank[rank] for rank in trial.ranks]
        zones, switches = {pod.zone for pod in members}, {pod.switches[0] for pod in members}
        assert len(set(trial.ranks)) == len(members)
        assert (len(zones) > 1) == (trial.span == "zones")
        assert trial.span == "zones" or (len(switches) > 1) == (trial.span == "racks")
        if trial.pattern == "messages":
            (own,) = {pod.switches[0] for pod in members[::2]}
            assert all(pod.switches != [own] for pod in members[1::2])


def test_a_pod_that_never_comes_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    pods = [ProbePod(node="here"), ProbePod(node="absent")]
    path = tmp_path / "probe.json"
    path.write_text(ProbeAssignment(pods=pods, rendezvous_port=port, join_seconds=0.3).model_dump_json())
    done = subprocess.run(
        [sys.executable, "-m", "autostage.runtime.probing", path],
        env=os.environ | {POD_IP_VARIABLE: "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "the pod on absent did not join" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.gpu
def test_gpus_are_timed_over_nccl(monkeypatch):
    gpus.need(2)
    monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", ",".join(os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
    )
    command = [sys.executable, "-m", "autostage.cli", "probe", "--devices", "gpu", "--no-store", "-o", "json"]
    result = ProbeResult.model_validate(json.loads(subprocess.check_output(command)))
    assert result.device_type == "gpu" and result.pods[0].ranks == 2
    assert {finding.pattern for finding in result.findings} == {"message", "all-reduce"}
    if gpus.are_real():  # From a third-generation slot across sockets, to beyond NVLink.
        assert all(1e9 < finding.speed.bytes_per_second < 2e12 for finding in result.findings)
