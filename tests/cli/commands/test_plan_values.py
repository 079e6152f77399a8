"""`autostage plan --cluster --values` costs a cluster as the operator would."""

import json

import pytest

from autostage.api.bundled import bundled
from autostage.api.errors import UserError
from autostage.cli.commands.plan import plan
from autostage.cli.local.job import LocalJob
from autostage.cli.options import OutputFormat
from autostage.runtime import local
from tests.operator.fixtures import graph, manifest, node

EFA = bundled("charts/autostage/examples/efa.yaml")


def test_values_put_a_saved_cluster_on_its_fast_network(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(local, "start", lambda spec: None)
    monkeypatch.setattr(LocalJob, "trace", lambda self: graph(layer_bytes=2**26))
    nodes = [node(name, 1, labels={"node.kubernetes.io/instance-type": "p5.48xlarge"}) for name in "ab"]
    for item in nodes:
        item["status"]["allocatable"] |= {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "10Gi"}
    job, cluster = tmp_path / "job.yaml", tmp_path / "nodes.yaml"
    job.write_text(json.dumps(manifest(parallelism={"replicas": 2})))
    cluster.write_text(json.dumps({"kind": "List", "items": nodes}))

    def planned(*values):
        plan(job, cluster, list(values), output=OutputFormat.JSON)
        return json.loads(capsys.readouterr().out)

    tcp, efa = planned(), planned(EFA)
    assert (tcp["networkProfile"], efa["networkProfile"]) == (None, "efa-p5")
    assert efa["stepSeconds"] < tcp["stepSeconds"]


def test_flags_for_a_cluster_and_for_this_machine_do_not_mix(tmp_path):
    with pytest.raises(UserError, match="add --cluster"):
        plan(tmp_path / "job.yaml", values=[EFA])
    with pytest.raises(UserError, match="this machine"):
        plan(tmp_path / "job.yaml", tmp_path / "nodes.yaml", measure=True)
