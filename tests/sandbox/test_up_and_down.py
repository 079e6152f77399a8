"""Starting and stopping leaves no process behind and harms none of the user's files."""

import shutil
import signal
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest

from autostage.api.errors import UserError
from autostage.sandbox import lifecycle
from autostage.sandbox.binaries import PROGRAMS, Binaries, Unavailable, find_binaries
from autostage.sandbox.layout import NODES, Sandbox
from tests.cluster import Cluster
from tests.sandbox.pods import await_log, container, output, pod, status

UP = """
import pathlib, sys
from autostage.sandbox.lifecycle import up
up(pathlib.Path(sys.argv[1]), chart=False)
"""


@pytest.fixture
def folder(binaries: Binaries, tmp_path: Path) -> Iterator[Path]:
    path = tmp_path / "it's my, $folder"
    yield path
    lifecycle.down(path)


def family(sandbox: Sandbox) -> list[psutil.Process]:
    supervisor = psutil.Process(int(sandbox.pid_file.read_text()))
    return [supervisor, *supervisor.children(recursive=True)]


def survivors(processes: list[psutil.Process], seconds: float = 0) -> list[psutil.Process]:
    def runs(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def failing_program(folder: Path) -> Path:
    path = folder / "failing"
    path.write_text("#!/bin/sh\necho it refuses >&2; exit 3\n")
    path.chmod(0o755)
    return path


def programs_on_path(folder: Path, programs: Binaries, monkeypatch: pytest.MonkeyPatch) -> None:
    folder.mkdir()
    for name, path in programs.items():
        (folder / name).symlink_to(path)
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.slow
def test_up_and_down_twice_beside_another_sandbox(
    folder: Path, bare_cluster: Cluster, monkeypatch: pytest.MonkeyPatch
) -> None:
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/mine").touch()
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("KUBECONFIG", str(bare_cluster.need_sandbox().kubeconfig))
    subprocess.run([sys.executable, "-c", UP, folder.name], check=True, capture_output=True)
    sandbox = lifecycle.up(Path(folder.name), chart=False)
    cluster = Cluster.of(sandbox)
    cluster.apply(pod("sleeper", container("trap '' TERM; echo up; sleep 600")))
    await_log(cluster, "sleeper", "up")
    (cluster.claim("runs") / "model").touch()
    assert not bare_cluster.get("pod", "sleeper")
    other_node_ip = bare_cluster.get("node", NODES[0])["status"]["addresses"][0]["address"]
    assert status(cluster, "sleeper")["podIP"].split(".")[:2] != other_node_ip.split(".")[:2]
    assert sandbox.kubeconfig.stat().st_mode & 0o077 == 0
    listed = subprocess.check_output(
        [sandbox.bin / "kubectl", "get", "pods", "-o", "name"], env={}, text=True
    )
    assert listed == "pod/sleeper\n"

    processes = family(sandbox)
    assert lifecycle.down(Path(folder.name))
    assert not survivors(processes)
    assert not lifecycle.down(folder)
    left = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    assert left == ["bin/mine", "volumes/default/runs/model"]


@pytest.mark.slow
def test_a_killed_supervisor_takes_everything_with_it_and_its_pid_is_not_trusted(folder: Path) -> None:
    with lifecycle.running(folder, chart=False) as sandbox:
        Cluster.of(sandbox).apply(pod("sleeper", container("echo up; sleep 600")))
        await_log(Cluster.of(sandbox), "sleeper", "up")
        processes = family(sandbox)
        processes[0].kill()
        assert not survivors(processes, 20)
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            sandbox.pid_file.write_text(str(bystander.pid))
            assert not lifecycle.down(folder)
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_up_leaves_nothing_running(folder: Path, number: signal.Signals) -> None:
    with psutil.Popen([sys.executable, "-c", UP, folder], stderr=subprocess.DEVNULL) as starter:
        while starter.poll() is None and not (Sandbox(folder).state / "etcd").exists():
            time.sleep(0.05)
        processes = starter.children(recursive=True)
        starter.send_signal(number)
    assert len(processes) >= 2 and not survivors(processes, 20)
    assert not (folder / "kubeconfig").exists()


@pytest.mark.slow
def test_deleting_the_folder_stops_the_sandbox(folder: Path) -> None:
    with lifecycle.running(folder, chart=False) as sandbox:
        processes = family(sandbox)
        shutil.rmtree(folder, ignore_errors=True)
        assert not survivors(processes, 20)


def test_a_failed_up_names_the_component_and_cleans_up(
    folder: Path, binaries: Binaries, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    programs_on_path(tmp_path / "path", binaries | {"kube-apiserver": failing_program(tmp_path)}, monkeypatch)
    with pytest.raises(UserError, match=r"(?s)kube-apiserver exited with status 3.*it refuses"):
        lifecycle.up(folder, chart=False)
    assert not [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]
    assert [path.name for path in folder.iterdir()] == [Sandbox(folder).private.name]


@pytest.mark.parametrize("name", ["kubeconfig", "bin/helm"])
def test_a_file_of_the_user_is_never_replaced(tmp_path: Path, name: str) -> None:
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="the sandbox did not write it"):
        lifecycle.up(tmp_path)
    assert not lifecycle.down(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_is_refused_as_the_folder(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="choose another folder"):
        lifecycle.up(tmp_path / "file")


def test_missing_programs_are_named(
    binaries: Binaries, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    programs_on_path(
        tmp_path / "path", {name: binaries[name] for name in PROGRAMS if name != "etcd"}, monkeypatch
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(Unavailable, match=r"needs etcd; .* install micromamba"):
        find_binaries()


@pytest.mark.parametrize(
    ("program", "message"),
    [("bwrap", "allow unprivileged user namespaces"), ("micromamba", "could not fetch")],
)
def test_a_program_that_refuses_is_quoted(
    program: str, message: str, binaries: Binaries, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    programs = {name: path for name, path in binaries.items() if name != "bwrap"}
    programs_on_path(tmp_path / "path", programs | {program: failing_program(tmp_path)}, monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(Unavailable, match=message) as refusal:
        find_binaries()
    assert "it refuses" in str(refusal.value)


def test_every_port_is_on_loopback_and_wants_credentials(bare_cluster: Cluster) -> None:
    sandbox = bare_cluster.need_sandbox()
    supervisor = family(sandbox)[0]
    listening = [
        connection.laddr
        for process in [supervisor, *(child for child in supervisor.children() if child.name() != "bwrap")]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) == 4, "etcd's two, the API server and the log server"
    context = ssl.create_default_context(cafile=sandbox.state / "pki/ca.crt")
    context.load_verify_locations(sandbox.state / "pki/backend-ca.crt")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    for ip, port in listening:
        assert ip.startswith("127.")
        with pytest.raises(OSError) as refusal:
            opener.open(f"https://{ip}:{port}/version", timeout=20)
        assert "CERTIFICATE_VERIFY_FAILED" not in str(refusal.value)
        assert not isinstance(refusal.value, urllib.error.HTTPError) or refusal.value.code == 401


@pytest.mark.slow
def test_pods_run_again_after_the_api_server_crashes(folder: Path) -> None:
    with lifecycle.running(folder, chart=False) as sandbox:
        cluster = Cluster.of(sandbox)
        next(process for process in family(sandbox) if process.name() == "kube-apiserver").kill()
        cluster.wait(
            lambda: not cluster.run("kubectl", "get", "--raw=/readyz", check=False).returncode, "a restart"
        )
        assert output(cluster, pod("after", container("echo ran"), nodeName=NODES[0])) == ["ran"]
