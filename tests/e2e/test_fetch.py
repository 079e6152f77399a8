"""`autostage fetch` through a real API server, for a user who has only the built-in `edit` role."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from autostage.api.errors import UserError
from autostage.cli.fetching.pod import FETCH_LABEL
from autostage.cli.fetching.remote import BLOCK_BYTES
from autostage.cli.main import app
from tests.cli.fetching.test_transfer import WEIGHTS, contents, put
from tests.e2e.accounts import kubeconfig_of
from tests.operator.driving import await_phase
from tests.operator.fixtures import manifest, template

FILES = {WEIGHTS: random.randbytes(BLOCK_BYTES + 99), "metrics.jsonl": b"1\n", "run.json": b"{}"}


@pytest.fixture
def act_as(namespace, tmp_path_factory, monkeypatch):
    def bind(role):
        account = f"--serviceaccount={namespace.namespace}:default"
        namespace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", account)
        monkeypatch.setenv(
            "KUBECONFIG", str(kubeconfig_of(namespace, "default", tmp_path_factory.mktemp(role)))
        )

    return bind


def fetch(namespace, *arguments):
    words = ["fetch", *map(str, arguments), "-n", namespace.namespace]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def await_no_pod(namespace):
    namespace.wait(lambda: not namespace.items("pods", FETCH_LABEL), "the fetch's pod to go")


def start_job(namespace):
    """Its trace pod holds the claim, and never ends."""
    folder = namespace.claim("runs", "ReadWriteOnce") / "tuned"
    namespace.config_map("code", {"sitecustomize.py": Path(__file__).with_name("actor.py").read_text()})
    pod = template({"env": [{"name": "PYTHONPATH", "value": "/code"}]})
    namespace.apply(manifest("tuned", code={"configMap": "code"}, output={"claimName": "runs"}, template=pod))
    namespace.wait(folder.exists, "the output folder")
    put(folder, FILES)
    return folder


def test_output_is_fetched_while_a_pod_of_the_job_has_the_claim(namespace, act_as, tmp_path):
    start_job(namespace)
    act_as("edit")
    fetch(namespace, "tuned", tmp_path)
    assert contents(tmp_path) == {name: FILES[name] for name in (WEIGHTS, "metrics.jsonl")}
    nodes = {event["source"].get("host") for event in namespace.items("events")} - {None}
    assert len(nodes | {pod["spec"]["nodeName"] for pod in namespace.items("pods")}) == 1
    await_no_pod(namespace)


@pytest.mark.slow
def test_output_is_fetched_after_the_pods_and_then_the_job_are_gone(namespace, act_as, tmp_path):
    folder = start_job(namespace)
    namespace.patch("apj", "tuned", {"spec": {"suspend": True}})
    await_phase(namespace, "tuned", "Suspended")
    namespace.wait(lambda: not namespace.items("pods"), "the job's pods to go")
    act_as("view")
    with pytest.raises(UserError, match="`edit` role"):
        fetch(namespace, "tuned", tmp_path / "a", "--image=python")
    act_as("edit")
    with pytest.raises(UserError, match=r"cannot start.*--image"):
        fetch(namespace, "tuned", tmp_path / "a", "--image=registry.invalid/python")
    assert not list(tmp_path.iterdir())
    fetch(namespace, "tuned", tmp_path / "a", "--checkpoints", "--image=python")
    assert contents(tmp_path / "a") == FILES

    namespace.kubectl("delete", "apj", "tuned")
    with pytest.raises(UserError, match="--claim"):
        fetch(namespace, "tuned", tmp_path / "b")
    with (folder / WEIGHTS).open("ab") as large:
        large.truncate(40 * BLOCK_BYTES)
    arguments = ["tuned", tmp_path / "b", "--claim=runs", "--image=python", "--only=model"]
    command = [sys.executable, "-m", "autostage.cli", "fetch", *arguments, "-n", namespace.namespace]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as interrupted:
        namespace.wait(lambda: any(p.stat().st_size for p in tmp_path.glob("b/.*/*.partial")), "a block", 180)
        interrupted.send_signal(signal.SIGINT)
        assert interrupted.communicate()[1].endswith("Run the command again to go on.\n")
    await_no_pod(namespace)
    assert not contents(tmp_path / "b")
    assert "640.0 MiB were copied" not in fetch(namespace, *arguments)
    assert subprocess.run(["cmp", folder / WEIGHTS, tmp_path / "b" / WEIGHTS]).returncode == 0
