"""`autostage probe` on this machine, and what it would ask of a cluster."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from autostage.api.bundled import bundled
from autostage.api.documents.reports import PEER_LOST, Failure
from autostage.api.errors import UserError
from autostage.api.hardware.cluster_settings import PROFILE_ANNOTATION
from autostage.api.probe import ProbePod
from autostage.cli.local import links
from autostage.cli.local.job import LocalJob
from autostage.cli.main import app
from autostage.cli.probing.cluster import ClusterProbe, ProbeOptions
from autostage.cli.probing.manifests import PROBE_LABEL
from autostage.cli.probing.runner import failure_message
from autostage.runtime import local
from autostage.runtime.probing.sampling import trials_of
from tests.operator.fixtures import GPU, graph, manifest, node
from tests.probing import probed

EFA = bundled("charts/autostage/examples/efa.yaml")


def autostage(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(links.LINKS_VARIABLE)
    monkeypatch.setattr(local, "start", lambda spec: None)
    monkeypatch.setattr(LocalJob, "trace", lambda self: graph(layer_bytes=2**24))
    job = tmp_path / "job.yaml"
    job.write_text(json.dumps(manifest(devices={"type": "cpu"}, parallelism={"replicas": 2})))
    return lambda *options: json.loads(autostage("plan", job, "-o", "json", *options))


def test_later_plans_use_a_probe_until_it_is_forgotten(planned):
    before = planned()
    command = [sys.executable, "-m", "autostage.cli", "probe", "--devices=cpu", "--seconds=0.1", "--store"]
    table = subprocess.check_output(command, text=True)
    assert "within a pod  message" in table and "all-reduce of" in table
    after = planned()
    assert "autostage probe" in after["notes"][0] and after["stepSeconds"] != before["stepSeconds"]
    assert planned("--links", "none")["stepSeconds"] == before["stepSeconds"]
    autostage("probe", "--forget")
    assert planned()["notes"] == before["notes"]


def test_a_named_result_is_used_and_a_bad_one_explained(planned, tmp_path):
    path, pods = tmp_path / "links.json", [ProbePod(node="local", ranks=2)]
    path.write_text(probed(pods, inside=1e6).model_dump_json())
    # Each of two ranks sends as many bytes as the model has.
    assert planned("--links", path)["stepSeconds"] == pytest.approx(4 * 2**24 / 1e6, rel=0.05)
    beyond = probed(pods).model_copy(update={"pods": [ProbePod(node="local")]})
    for text, advice in [
        ("{", "is not JSON"),
        ('{"version": 9}', "format version 9"),
        (beyond.model_dump_json(), "names a rank beyond"),
        (probed(pods, device_type="gpu").model_dump_json(), "--devices cpu"),
    ]:
        path.write_text(text)
        with pytest.raises(UserError, match=advice):
            planned("--links", path)
    links.store(probed(pods)).write_text("{")
    assert "stored probe is ignored" in planned()["notes"][0]


def test_a_clusters_options_need_the_cluster():
    with pytest.raises(UserError, match="--node is for a probe in a cluster"):
        autostage("probe", "--node", "a")


class Listing:
    namespace = "autostage-system"

    def __init__(self, nodes, pods=()):
        self._items = {"/api/v1/nodes": nodes, "/api/v1/pods": pods}

    def get(self, path, query):
        return {"items": self._items.get(path, [])}


def probe_of(nodes, pods=(), **options):
    options = ProbeOptions(Listing.namespace, image="runtime", **options)
    return ClusterProbe(Listing(nodes, pods), options, lambda _: None).manifests


def test_a_large_cluster_gets_few_pods_that_cover_every_span():
    nodes = [
        node(f"n{i}", 8, labels={"topology.kubernetes.io/zone": f"z{i % 3}", f"{GPU}.clique": f"r{i % 15}"})
        for i in range(300)
    ]
    assignment = probe_of(nodes).assignment
    assert sorted(pod.ranks for pod in assignment.pods) == [1] * 16 + [8]
    trials = trials_of(assignment)
    assert {trial.span for trial in trials} == {"pod", "node", "rack", "racks", "zones"}
    assert max(len(trial.ranks) for trial in trials if trial.pattern == "messages") >= 10


def test_pods_get_their_nodes_network_profile():
    nodes = [node(name, 8, labels={"node.kubernetes.io/instance-type": "p5.48xlarge"}) for name in "ab"]
    for item in nodes:
        item["status"]["allocatable"] |= {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "10Gi"}
    nodes.append(node("plain", 8))
    probe = probe_of(nodes, values=[EFA])
    assert [pod.node for pod in probe.assignment.pods] == ["a", "b"]
    for pod in probe.dependents("uid")[2:]:
        assert pod["metadata"]["annotations"][PROFILE_ANNOTATION] == "efa-p5"
        assert {GPU, "vpc.amazonaws.com/efa"} <= pod["spec"]["containers"][0]["resources"]["limits"].keys()
    over_tcp = probe_of(nodes, values=[EFA], network="none").assignment
    assert over_tcp.network_profile is None and len({pod.node for pod in over_tcp.pods}) == 3
    with pytest.raises(UserError, match="one of: efa-p5, none"):
        probe_of(nodes, values=[EFA], network="ib")


def test_pods_have_a_jobs_security_defaults_and_neither_its_rights_nor_its_labels():
    probe = probe_of([node(name, 1) for name in "ab"])
    for pod in probe.dependents("uid")[2:]:
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        assert spec["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert not spec["automountServiceAccountToken"] and "serviceAccountName" not in spec
        assert pod["metadata"]["labels"] == {PROBE_LABEL: probe.name}
        (volume,) = (volume for volume in spec["volumes"] if "configMap" in volume)
        (mount,) = (mount for mount in container["volumeMounts"] if mount["name"] == volume["name"])
        (file,) = probe.config_map()["data"]
        assert volume["configMap"]["name"] == probe.name
        assert f"{mount['mountPath']}/{file}" in container["command"]


def test_busy_nodes_are_left_out_unless_they_were_named():
    nodes = [node(name, 1) for name in "abc"]
    holder = {"spec": {"nodeName": "a", "containers": [{"resources": {"limits": {GPU: "1"}}}]}}
    assert [pod.node for pod in probe_of(nodes, [holder]).assignment.pods] == ["b", "c"]
    with pytest.raises(UserError, match=r"cannot use a \(1 node busy\)"):
        probe_of(nodes, [holder], names=["a", "b", "c"])
    with pytest.raises(UserError, match="needs two free devices"):
        probe_of(nodes[:2], [holder])


def ended(message):
    return {"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"message": message}}}]}


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        (ended(Failure(reason="NoGPU", message="torch sees 0").model_dump_json()), "torch sees 0"),
        (ended("No module named autostage.runtime.probing"), "upgrade the chart"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "UnexpectedAdmissionError"),
        ({"phase": "Pending", "conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}, "--node"),
        (
            {
                "phase": "Pending",
                "containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}],
            },
            "--image",
        ),
    ],
)
def test_the_pod_at_fault_is_named_before_its_peers(status, advice):
    probe = probe_of([node(name, 1) for name in "ab"])
    bereft = ended(Failure(reason=PEER_LOST, message="b has gone").model_dump_json())
    pods = {name: {"status": s} for name, s in zip(probe.pod_names, (bereft, status), strict=True)}
    problem = failure_message(probe, pods, 30)
    assert "pod on b" in problem and advice in problem
