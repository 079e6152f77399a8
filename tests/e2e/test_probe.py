"""`autostage probe --cluster` with real pods, in a namespace that enforces the restricted level."""

import json
import signal
import subprocess
import sys

import pytest
import yaml
from typer.testing import CliRunner

from autostage.api.errors import UserError
from autostage.api.hardware.links import links_annotation
from autostage.api.probe import ProbeResult
from autostage.cli.main import app
from autostage.cli.probing.manifests import PROBE_LABEL
from autostage.sandbox.node.modes import Mode
from tests.e2e.admission_chain import policy
from tests.operator.driving import POOL_LABEL, Pool, await_phase

TAINT = {"key": "example.com/probed", "effect": "NoSchedule"}
ROOM = {"cpu": "1", "memory": "8Gi"}


def probe(*arguments):
    return CliRunner().invoke(app, ["probe", "--cluster", *arguments], catch_exceptions=False).stdout


def is_tidy(namespace):
    kinds = "pods,services,configmaps,networkpolicies"
    return not namespace.kubectl("get", kinds, "-l", PROBE_LABEL, "-o", "name")


@pytest.mark.slow
def test_stored_figures_reach_the_operators_plans(namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", namespace.env["KUBECONFIG"])
    labels, chosen = {POOL_LABEL: "probed"}, ("-l", f"{POOL_LABEL}=probed")
    with (
        namespace.node("probed-a", labels, ROOM | {"cpu": "3"}, [TAINT]),
        namespace.node("probed-b", labels, ROOM, [TAINT]),
    ):
        options = ("-n", namespace.namespace, "--tolerate", TAINT["key"], "--seconds", "0.1", "--store")
        result = ProbeResult.from_json(probe(*chosen, *options, "-o", "json"))
        assert {finding.span for finding in result.findings} == {"pod", "node", "rack"}
        namespace.wait(lambda: is_tidy(namespace), "the probe's objects to go")
        for name in ("probed-a", "probed-b"):
            namespace.set_node_mode(name, Mode.HOLD)
        pool = Pool(namespace, "probed", [])
        pool.submit(pool.job(pod={"tolerations": [TAINT]}, devices={"type": "cpu", "min": 2}))
        notes = await_phase(namespace, "job", "Running")["status"]["plan"]["notes"]
        assert any("`autostage probe` measured" in note for note in notes)
        probe(*chosen, "--forget")
        annotations = namespace.get("node", "probed-a")["metadata"]["annotations"]
        assert links_annotation("cpu", with_profile=False) not in annotations


def test_an_interrupted_probe_leaves_nothing(namespace):
    with namespace.node("held", {}, ROOM | {"cpu": "2"}, [TAINT], Mode.HOLD):
        options = ["-n", namespace.namespace, "--node", "held", "--tolerate", TAINT["key"]]
        command = [sys.executable, "-m", "autostage.cli", "probe", "--cluster", *options]
        with subprocess.Popen(command, env=namespace.env, stderr=subprocess.PIPE, text=True) as process:
            try:
                namespace.wait(lambda: namespace.items("pods", PROBE_LABEL), "the probe's pod")
            finally:
                process.send_signal(signal.SIGINT)
            assert "The probe was stopped." in process.communicate(timeout=30)[1]
        namespace.wait(lambda: is_tidy(namespace), "the probe's objects to go")


@pytest.mark.slow
def test_a_probe_runs_where_user_ids_must_be_in_a_projects_range(namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", namespace.env["KUBECONFIG"])
    fields = (f"object.spec.securityContext.?{name}.orValue(1000650000)" for name in ("runAsUser", "fsGroup"))
    in_range = " && ".join(f"{field} >= 1000650000" for field in fields)
    options = ("-n", namespace.namespace, "--node", "ranged", "--tolerate", TAINT["key"], "--seconds", "0.05")
    with (
        namespace.node("ranged", {}, ROOM | {"cpu": "2"}, [TAINT]),
        policy(namespace, in_range, "not in range", reason="Forbidden"),
    ):
        assert ProbeResult.from_json(probe(*options, "-o", "json")).findings


def test_a_tenant_cannot_change_the_figures(namespace, tmp_path, monkeypatch):
    account, role = f"--serviceaccount={namespace.namespace}:default", f"{namespace.namespace}-nodes"
    config = yaml.safe_load(namespace.kubectl("config", "view", "--minify", "--flatten"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "default").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    with pytest.raises(UserError, match="may not list nodes"):
        probe()
    namespace.kubectl("create", "clusterrole", role, "--verb=list", "--resource=nodes")
    namespace.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", account)
    try:
        for options, advice in [
            ((), "pass --image"),
            (("--image", "runtime"), "choose one with --namespace"),
            (("--image", "runtime", "--store"), "right to patch nodes"),
        ]:
            with pytest.raises(UserError, match=advice):
                probe("--devices", "cpu", *options)
    finally:
        namespace.kubectl("delete", "clusterrolebinding,clusterrole", role)
