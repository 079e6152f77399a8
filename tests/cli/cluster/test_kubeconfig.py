"""The commands for jobs in a cluster find it as kubectl does, and say why when they cannot."""

import json
import socket
import subprocess

import pytest
import yaml

from autostage.api.errors import UserError
from autostage.cli.cluster import connection
from autostage.cli.cluster.job import open_cluster_job


@pytest.fixture
def port():
    """Refuses connections until it listens, and then never answers."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def kubeconfig(tmp_path, port, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def write(name, current=None, **context):
        server = f"http://127.0.0.1:{port.getsockname()[1]}/{name}"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name if current is None else current,
            "clusters": [{"name": name, "cluster": {"server": server}}],
            "contexts": [{"name": name, "context": {"cluster": name, **context}}],
        }
        (tmp_path / name).write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / name))
        return tmp_path / name

    return write


@pytest.mark.parametrize("context", [None, "c"])
def test_several_files_are_merged_as_kubectl_merges_them(context, kubeconfig, binaries, monkeypatch):
    files = [kubeconfig("a", current=""), kubeconfig("b", namespace="team"), kubeconfig("c")]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, files)))
    command = [binaries["kubectl"], "config", "view", "--minify", "-ojson", f"--context={context or ''}"]
    expected = json.loads(subprocess.check_output(command))
    ours = connection.Connection(context=context)
    assert ours.server == expected["clusters"][0]["cluster"]["server"]
    assert ours.namespace == expected["contexts"][0]["context"].get("namespace", "default")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "there is no kubeconfig"),
        ("", "cannot use the kubeconfig"),
        ("{", "cannot use the kubeconfig"),
        ("some words", "cannot use the kubeconfig"),
        ("kind: Config", "has no current context"),
        ("{current-context: gone, contexts: [{name: a}]}", "no context gone; pass --context with one of: a"),
    ],
)
def test_a_kubeconfig_that_cannot_be_used(text, words, kubeconfig):
    path = kubeconfig("a")
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(UserError, match=words):
        open_cluster_job("job")


@pytest.mark.parametrize(("listens", "words"), [(False, "refused"), (True, "timed out")])
def test_a_cluster_that_does_not_answer(listens, words, kubeconfig, port, monkeypatch):
    kubeconfig("a")
    monkeypatch.setattr(connection, "READ_SECONDS", 0.1)
    if listens:
        port.listen()
    with pytest.raises(UserError, match=f"cannot reach the cluster at http://127.0.0.1.*{words}"):
        open_cluster_job("job")
