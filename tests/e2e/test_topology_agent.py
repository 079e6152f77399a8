"""The topology agent's DaemonSet, and what the API server lets its pods write."""

import http.client
import json
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

from autostage.api.hardware.gpus import GPUS_ANNOTATION, NodeGpus
from autostage.sandbox.layout import OPERATOR_NAMESPACE
from autostage.sandbox.node.modes import MODE_ANNOTATION, Mode
from tests.cluster import Cluster, Object
from tests.operator.fixtures import GPU, record

AGENT = "autostage-topology"
OWN, OTHER = "agent-own", "agent-other"
PUBLISH = {"metadata": {"annotations": {GPUS_ANNOTATION: record(2)}}}
MATRIX = """\
\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity
GPU0\t X \tNV4\t0-15\t0
GPU1\tNV4\t X \t0-15\t0

Legend:
"""


@dataclass(frozen=True)
class Caller:
    """Not kubectl, which would send the administrator's certificate beside the token."""

    server: str
    trust: ssl.SSLContext
    token: str

    def patch(self, path: str, patch: Object) -> tuple[int, str]:
        connection = http.client.HTTPSConnection(urlsplit(self.server).netloc, context=self.trust, timeout=30)
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/merge-patch+json"}
        try:
            connection.request("PATCH", f"/api/v1/nodes/{path}", json.dumps(patch), headers)
            response = connection.getresponse()
            return response.status, json.load(response).get("message", "")
        finally:
            connection.close()


def caller(system: Cluster, *binding: str) -> Caller:
    server = system.kubectl("config", "view", "-o", "jsonpath={.clusters[0].cluster.server}")
    trust = ssl.create_default_context(cadata=system.get("configmap", "kube-root-ca.crt")["data"]["ca.crt"])
    return Caller(server, trust, system.kubectl("create", "token", AGENT, *binding).strip())


@pytest.fixture(scope="module")
def system(cluster: Cluster) -> Iterator[Cluster]:
    inside = cluster.within(OPERATOR_NAMESPACE)
    taint = {"key": GPU, "value": "present", "effect": "NoSchedule"}
    with inside.node(OWN, {f"{GPU}.present": "true"}, {GPU: "2"}, [taint], Mode.HOLD), inside.node(OTHER):
        yield inside


@pytest.fixture(scope="module")
def agent_pod(system: Cluster) -> Object:
    def bound() -> list[Object]:
        pods = system.items("pods", "app.kubernetes.io/component=topology-agent")
        return [pod for pod in pods if pod["spec"].get("nodeName")]

    (pod,) = system.wait(bound, "the agent's pod")
    return pod


@pytest.fixture(scope="module")
def agent(system: Cluster, agent_pod: Object) -> Caller:
    return caller(system, "--bound-object-kind=Pod", f"--bound-object-name={agent_pod['metadata']['name']}")


def test_it_runs_on_gpu_nodes_alone_without_a_gpu_or_a_privilege(system: Cluster, agent_pod: Object) -> None:
    assert system.get("daemonset", AGENT)["status"]["desiredNumberScheduled"] == 1
    assert agent_pod["spec"]["nodeName"] == OWN
    assert GPU not in json.dumps(agent_pod["spec"]["containers"][0]["resources"])
    # The API server warns of every pod in the namespace that the new level would refuse.
    level = "pod-security.kubernetes.io/enforce=restricted"
    assert not system.run("kubectl", "label", "--dry-run=server", "namespace", system.namespace, level).stderr


def test_it_may_write_change_and_remove_its_own_record(system: Cluster, agent: Caller) -> None:
    for text in (record(1), record(2), None):
        assert agent.patch(OWN, {"metadata": {"annotations": {GPUS_ANNOTATION: text}}}) == (200, "")
        assert system.get("node", OWN)["metadata"]["annotations"].get(GPUS_ANNOTATION) == text


def test_it_may_not_write_for_another_node_or_without_a_pod(system: Cluster, agent: Caller) -> None:
    for code, message in (agent.patch(OTHER, PUBLISH), caller(system).patch(OWN, PUBLISH)):
        assert code == 403 and "only to the node that its pod runs on" in message


OWNER = {"apiVersion": "v1", "kind": "Namespace", "name": "gone", "uid": "0"}
BEYOND_ITS_RECORD = {
    "new label": {"metadata": {"labels": {"team": "red"}}},
    "removed label": {"metadata": {"labels": {f"{GPU}.present": None}}},
    "no labels": {"metadata": {"labels": None}},
    "taints": {"spec": {"taints": None}},
    "cordon": {"spec": {"unschedulable": True}},
    "new annotation": {"metadata": {"annotations": {GPUS_ANNOTATION: record(2), "team": "red"}}},
    "changed annotation": {"metadata": {"annotations": {MODE_ANNOTATION: "run"}}},
    "removed annotation": {"metadata": {"annotations": {MODE_ANNOTATION: None}}},
    "no annotations": {"metadata": {"annotations": None}},
    "finalizer": {"metadata": {"finalizers": ["example.com/keep"]}},
}


@pytest.mark.parametrize("change", BEYOND_ITS_RECORD)
def test_it_may_change_nothing_else_on_its_node(agent: Caller, change: str) -> None:
    code, message = agent.patch(OWN, BEYOND_ITS_RECORD[change])
    assert code == 403 and "only the annotation" in message


def test_it_may_set_no_owner_and_no_status(system: Cluster, agent: Caller) -> None:
    # Many clusters do not ask that whoever sets an owner may delete. This right makes the sandbox like them.
    name, account = "agent-deletes", f"--serviceaccount={system.namespace}:{AGENT}"
    try:
        system.kubectl(
            "create", "clusterrole", name, "--verb=delete", "--resource=nodes", f"--resource-name={OWN}"
        )
        system.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", account)
        owned = {"metadata": {"ownerReferences": [OWNER]}}
        system.wait(lambda: "only the annotation" in agent.patch(OWN, owned)[1], "the policy's refusal", 10)
    finally:
        system.kubectl("delete", "clusterrole,clusterrolebinding", name, "--ignore-not-found")
    assert agent.patch(f"{OWN}/status", {"status": {"allocatable": {GPU: "64"}}})[0] == 403


def test_the_real_agent_publishes_a_saved_matrix(system: Cluster) -> None:
    spec = system.get("daemonset", AGENT)["spec"]["template"]["spec"]
    spec |= {
        "nodeName": OTHER,
        "affinity": None,
        "volumes": [{"name": "saved", "configMap": {"name": "saved"}}],
    }
    spec["containers"][0] |= {
        "args": ["--from-file", "/saved/topo.txt"],
        "volumeMounts": [{"name": "saved", "mountPath": "/saved"}],
    }
    try:
        system.config_map("saved", {"topo.txt": MATRIX})
        system.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "saved"}, "spec": spec})
        text = system.wait(
            lambda: system.get("node", OTHER)["metadata"]["annotations"].get(GPUS_ANNOTATION), "the record"
        )
    finally:
        system.kubectl("delete", "pod,configmap", "saved", "--ignore-not-found", "--wait=false")
    assert NodeGpus.from_json(text).links == [["X", "NV4"], ["NV4", "X"]]
